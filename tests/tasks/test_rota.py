from rtaffinity.tasks.rota import Rota


def test_ids_that_churn_faster_than_their_turns_neither_pile_up_nor_delay_the_living():
    rota, turns = Rota[int](), 0
    for start in range(1, 100_000, 100):
        living = {0, *range(start, start + 100)}
        rota.add(living, living=living)
        assert len(rota) <= len(living)
        turns += 0 in rota.take(10)
    assert turns >= 500
