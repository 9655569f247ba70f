from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rtaffinity.errors import InputError
from rtaffinity.model.problem import Role, Task
from rtaffinity.policy.file import PolicyFile, load_policy_file, parse_policy_file
from rtaffinity.policy.prolog.knowledge import covered
from tests.policy.hosts import covers, learned, problem, written

HOST = problem()
CLAUSE = "assign(Control0, Bulk0) :- shares_lp(Control0, Bulk0), off_intr_lp(Bulk0)."


def test_what_is_written_is_read_back_and_is_prolog():
    host = problem(tasks=[Task('a"\\\n%', Role.CRITICAL, 100), Task("µ.")])
    policy = learned(host, lambda rows: rows[:, 0] == rows[:, 1], [1, 1])
    file = PolicyFile(policy, {task.name: 1 for task in host.tasks}, {"cpu_model": 'A "72"'}, {"µ.": 2})
    read = parse_policy_file(file.text(), "policy.pl", host)
    assert (read.policy.clauses, read.policy.sentence) == (policy.clauses, policy.sentence)
    assert (read.assignment, read.hardware, read.widths) == (file.assignment, file.hardware, file.widths)
    assert covered(file.text(), ["policy_format(1)", 'placed("µ.", 1)']) == [True, True]


@pytest.mark.parametrize(
    "text",
    [
        "assign(V0,V1):-shares_lp(V0,V1),off_intr_lp(V1).",
        "assign(Bulk0, CONTROL_0) :- % why\n\tCONTROL_0 == Bulk0, /* so */ true,\n off_intr_lp( Bulk0 ) .",
        f"\ufeffpolicy_format(1).\r\n% note\r\n{CLAUSE}\r\n",
        f"% note\r{CLAUSE}",
    ],
)
def test_a_rule_may_be_written_as_people_write(tmp_path, text):
    (path := tmp_path / "policy.pl").write_bytes(text.encode())
    assert load_policy_file(path, HOST).policy.clauses == (CLAUSE,)


@pytest.mark.parametrize(
    ("clause", "digest"),
    [(CLAUSE, "16afcdc5"), ("assign(Control0, Bulk0) :- Control0 = 3, Bulk0 = 0.", "8c355dc7")],
)
def test_a_file_keeps_the_digest_that_release_0_2_0_stored(clause, digest):
    text = f'placed("control0", 1). width("bulk0", 2). {clause}'
    assert parse_policy_file(text, "policy.pl", HOST).digest == digest


def test_the_papers_listings_are_accepted():
    listing_6 = "assign(V0,V1):- on_intr_lp_count(V1,V2), zero(V2), min_shared(V0,V1,V3), one(V3)."
    policy = written(HOST, listing_6)
    assert policy.clauses == (
        "assign(CriticalTasks, BackgroundTasks) :- "
        "on_intr_lp_count(BackgroundTasks, 0), min_shared(CriticalTasks, BackgroundTasks, 1).",
    )
    assert [covers(policy, HOST, {"control0": cpu, "bulk0": 1}) for cpu in (1, 2)] == [True, False]
    assert "on_cr_intr_ht" in written(HOST, "assign(V0,V1):- on_crcl_intr_ht(V0).").clauses[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "1:1: the policy has no assign clause"),
        (":- initialization(halt).", "1:1: expected assign"),
        ("assign(Control0) :- shell(ls).", "1:21: shell is not a relation"),
        ("assign(BackgroundTasks) :- maplist(halt, BackgroundTasks).", "1:36: halt is not a relation"),
        (
            "assign(Control0) :-\n  on_intr(Control0).",
            "2:3: on_intr is not a relation.*did you mean on_intr_",
        ),
        ("assign(Contrl0) :- lp(Contrl0).", r"1:8: Contrl0 is not a task; did you mean Control0\?"),
        ("assign(control0).", "1:8: expected a task's name with a capital letter"),
        ("assign(V0) :- lp(V0).", "1:18: V0 is not a task"),
        ("assign(Control0) :- lp(Bulk0).", "1:24: Bulk0 is not in the head"),
        ("assign(V0,V0).", "1:11: V0 is in the head twice"),
        ("assign(V0,V1) :- shares_lp(V0).", "1:18: shares_lp takes 2 arguments, not 1"),
        ("assign(V0,V1) :- lp(V0)\n", "1:24: expected ',' or a full stop, found the end"),
        ("assign(V0,V1) :- lp(V0) ; lp(V1).", "1:25: .*one clause for each"),
        ("assign(CriticalTasks) :- on_intr_lp(CriticalTasks).", "1:37: CriticalTasks is a list"),
        ("assign(Bulk0) :- on_intr_lp_count(Bulk0, 0).", "1:35: expected CriticalTasks or"),
        ("assign(V0,V1) :- on_intr_lp_count(V1,N), N < 0.", "1:42: no count can keep"),
        ("assign(V0,V1) :- zero(N).", "1:23: nothing before this counts"),
        ("policy_format(2).\nnew(syntax", "1:1: .*format 2.*upgrade"),
        ('width("a", 0).', "1:1: the width of 'a' is 0"),
        ('placed("a", 1). placed("a", 2).', "1:17: placed is given twice"),
        ('hardware("\\q", "").', "1:10: this text holds a bad escape"),
        ("assign(_).\n" * 101, "101:1: .*100 clauses at most"),
        ("%" * 300_000, " a policy may have 262144 characters at most"),
        ("assign" + "(" * 100_000, "1:8: expected"),
        ("/* " * 80_000, "1:1: expected"),
    ],
    ids=lambda text: text[:30],
)
def test_a_fault_is_named_with_its_place(text, message):
    with pytest.raises(InputError, match=f"^policy.pl:{message}"):
        written(HOST, text)


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    (path := tmp_path / "policy.pl").write_bytes(CLAUSE.encode("utf-16"))
    for bad, message in (
        (path, "not UTF-8"),
        (tmp_path, "Is a directory"),
        (tmp_path / "no", "No such file"),
    ):
        with pytest.raises(InputError, match=message):
            load_policy_file(bad, HOST)


@settings(max_examples=400)
@given(st.integers(0, 95), st.integers(0, 6), st.text('()[],._0 9NV"\\+=<>%', max_size=3))
def test_an_edited_rule_is_refused_or_reads_back_the_same(place, cut, typed):
    text = "assign(Bulk0, CriticalTasks) :- max_shared([Bulk0], CriticalTasks, N), N =< 1, Bulk0 \\= 2."
    policy = None
    with suppress(InputError):
        policy = written(HOST, text[:place] + typed + text[place + cut :])
    assert policy is None or written(HOST, PolicyFile(policy).text()) == policy
