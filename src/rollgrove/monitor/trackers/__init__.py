"""Sending a run's metrics to experiment trackers: TensorBoard, Weights & Biases, MLflow and Trackio."""
