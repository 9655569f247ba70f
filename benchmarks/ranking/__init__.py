"""Training and judging the ranker behind `strategy: portfolio`."""
