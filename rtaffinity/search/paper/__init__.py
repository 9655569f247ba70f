"""The methods of Gualtieri, Juette and Dasari (ECRTS 2025, doi:10.4230/LIPIcs.ECRTS.2025.14)."""

from rtaffinity.model.strategy import Strategy
from rtaffinity.search.paper.baselines import Entropy, Random
from rtaffinity.search.paper.smal_ilp import SmalIlp, SmalNsIlp
from rtaffinity.search.paper.smal_nn import SmalNn, SmalNsNn
from rtaffinity.search.strategy import StrategyFactory

STRATEGIES: dict[Strategy, StrategyFactory] = {
    Strategy.SMAL_ILP: SmalIlp,
    Strategy.SMAL_NS_ILP: SmalNsIlp,
    Strategy.SMAL_NN: SmalNn,
    Strategy.SMAL_NS_NN: SmalNsNn,
    Strategy.ENTROPY: Entropy,
    Strategy.RANDOM: Random,
}
