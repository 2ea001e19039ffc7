"""From folders of images and labels to augmented batches."""
