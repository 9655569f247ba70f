"""Finds the threads that each task consists of, and follows them."""

from rtaffinity.tasks.follower import Follower
from rtaffinity.tasks.procfs import read_thread
from rtaffinity.tasks.surveying import SurveyedProcess, SurveyedThread, survey

__all__ = ["Follower", "SurveyedProcess", "SurveyedThread", "read_thread", "survey"]
