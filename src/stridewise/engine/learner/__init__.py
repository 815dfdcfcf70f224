"""The learner, which turns credited rollouts into new weights."""
