"""What both detectors share. Nothing here knows which detector it has."""
