"""The learner turns credited rollouts into new weights."""
