"""The names of the search strategies, apart from their code so that naming one imports no NumPy."""

from enum import StrEnum


class Strategy(StrEnum):
    SMAL_GP = "smal-gp"
    SMAL_ILP = "smal-ilp"
    SMAL_NS_ILP = "smal-ns-ilp"
    SMAL_NN = "smal-nn"
    SMAL_NS_NN = "smal-ns-nn"
    ENTROPY = "entropy"
    RANDOM = "random"
    PORTFOLIO = "portfolio"
