"""PPFS-YOLO: YOLOv12 with frequency-spatial fusion (FSF) and edge-guided supervision (FIM)."""
