"""From detections and labels to scores."""
