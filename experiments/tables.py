"""The papers' tables, for tools/reproduce.py and tools/compare.py. Every figure here is the papers' own."""

from common.studies.tables import Row, Table


def scores(map50: float, map50_95: float, *by_class: float) -> dict[str, float]:
    return {"map50": map50, "map": map50_95} | dict(zip(("Dent", "Hole", "Rusty"), by_class))


PPFS_6 = [  # mAP50, mAP50:95, Table 7's AP50 by class; Table 9's latency
    ("YOLO12s", "yolo12s", (52.51, 29.58, 58.61, 60.87, 38.04), 14.3),
    ("YOLOv10n", "yolov10n", (46.55, 24.93, 50.10, 59.81, 29.73), 10.1),
    ("YOLO11n", "yolo11n", (48.10, 25.20, 54.14, 56.88, 33.28), 8.7),
    ("RT-DETR-l", "rtdetr_l", (52.49, 30.83, 57.06, 64.15, 36.27), 31.3),
    ("YOLOv8s", "yolov8s", (52.56, 29.67, 54.32, 65.44, 37.93), 6.2),
    ("PPFS-YOLO", "ppfs_full", (64.86, 37.49, 66.85, 83.06, 44.66), 17.2),
]
PPFS_8 = [
    Row("YOLO12s", "yolo12s", scores(52.76, 30.65), pretrained=True),
    Row("+ FSF", "ppfs_fsf_only", scores(54.55, 31.88), pretrained=True),
    Row("+ FIM", "ppfs_fim_only", scores(53.71, 31.58), pretrained=True),
    Row("+ FSF + FIM, λ = 0", "ppfs_no_physics", scores(53.59, 31.00), pretrained=True),
    Row("PPFS-YOLO", "ppfs_full", scores(64.86, 37.49), pretrained=True),
]
TRANSFER = ("epochs=30", "lr=0.002")
PPFS_10 = [
    Row("YOLO12s", "yolo12s", scores(95.6, 93.8), TRANSFER, fine_tunes=True),
    Row("PPFS-YOLO", "ppfs_full", scores(93.6, 91.9), TRANSFER, fine_tunes=True),
]
# The paper shows its sweep only as a figure, so these values are our own.
SWEEP = {
    "physics_weight": (0.1, 0.25, 1.0, 2.0),
    "lr_boost": (1, 3, 10),
    "gate_bias": (0, 0.5, 2),
    "gamma": (0.01, 0.05, 0.2),
}
PPFS_SWEEP = [PPFS_8[-1]] + [
    Row(f"{key} {value}", "ppfs_full", settings=(f"{key}={value}",), pretrained=True)
    for key, values in SWEEP.items()
    for value in values
]

FFMDE = [  # mAP50 and mAP50:95 on NEU-DET, then on GC10-DET
    ("1 RT-DETR-R18", "rtdetr_r18", (66.2, 40.9), (54.6, 27.7)),
    ("2 CEM", "ffmde_cem", (66.7, 41.1), (54.7, 26.1)),
    ("3 LOHCS", "ffmde_lohcs", (67.1, 40.6), (54.8, 26.9)),
    ("4 MFFN", "ffmde_mffn", (67.9, 40.7), (55.7, 27.0)),
    ("5 BBDES", "ffmde_bbdes", (66.7, 41.7), (54.9, 27.1)),
    ("6 AIFITSSA", "ffmde_tssa", (68.2, 41.2), (55.1, 27.8)),
    ("7 AtUP", "ffmde_atup", (68.3, 39.6), (56.3, 28.2)),
    ("8 MFFN, BBDES", "ffmde_mffn_bbdes", (68.1, 42.2), (56.0, 27.6)),
    ("9 MFFN, AIFITSSA", "ffmde_mffn_tssa", (68.6, 41.7), (55.3, 26.8)),
    ("10 MFFN, AtUP", "ffmde_mffn_atup", (69.0, 42.6), (56.8, 27.6)),
    ("11 MFFN, AIFITSSA, AtUP", "ffmde_mffn_tssa_atup", (69.2, 42.2), (57.1, 27.4)),
    ("12 FF-MDE", "ffmde_full", (70.3, 42.5), (57.9, 28.0)),
]
NEU = [Row(label, name, scores(*figures)) for label, name, figures, _ in FFMDE]
GC10 = [Row(label, name, scores(*figures)) for label, name, _, figures in FFMDE]

tables = {
    "ppfs-6": Table(
        "PPFS-YOLO, Tables 6 and 7: detectors on the container set",
        [
            Row(label, name, scores(*figures), pretrained=name in ("yolo12s", "ppfs_full"))
            for label, name, figures, _ in PPFS_6
        ],
    ),
    "ppfs-8": Table("PPFS-YOLO, Table 8: ablation on the container set", PPFS_8),
    "ppfs-9": Table(
        "PPFS-YOLO, Table 9: latency (the paper's is on an RTX 3090)",
        [Row(label, name, {"latency_ms": latency}) for label, name, _, latency in PPFS_6],
        trains=False,
    ),
    "ppfs-10": Table("PPFS-YOLO, Table 10: transfer to KolektorSDD2", PPFS_10),
    "ppfs-sweep": Table("PPFS-YOLO: sensitivity to λ, the learning-rate boost, the gate bias and γ", PPFS_SWEEP),
    "ffmde-2": Table("FF-MDE, Table 2: ablation on NEU-DET", NEU),
    "ffmde-3": Table("FF-MDE, Table 3: ablation on GC10-DET", GC10),
    "ffmde-4": Table("FF-MDE, Table 4: detectors on NEU-DET", [NEU[0], NEU[-1]]),
    "ffmde-5": Table("FF-MDE, Table 5: detectors on GC10-DET", [GC10[0], GC10[-1]]),
}
tables["ppfs-7"] = tables["ppfs-6"]
