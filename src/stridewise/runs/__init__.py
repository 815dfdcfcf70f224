"""The output folders, with their manifests, migrations, rollouts and trackers."""
