"""Problems and how they are judged: readers, generated tasks, graders and environments."""
