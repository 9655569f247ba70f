"""Finds the threads that each task consists of, and follows them."""

from rtaffinity.tasks.cgroups import unit_of
from rtaffinity.tasks.follower import Follower
from rtaffinity.tasks.procfs import is_alive, read_thread
from rtaffinity.tasks.surveying import SurveyedProcess, SurveyedThread, survey

__all__ = ["Follower", "SurveyedProcess", "SurveyedThread", "is_alive", "read_thread", "survey", "unit_of"]
