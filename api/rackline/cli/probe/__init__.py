"""`rackline probe`: selects flows, measures them with a TrainingJob, and infers each link's bandwidth."""
