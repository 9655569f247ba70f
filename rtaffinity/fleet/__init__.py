"""Policies that come from outside, and policies on their way out to other machines and tools."""
