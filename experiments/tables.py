"""The papers' tables, for tools/reproduce.py and tools/compare.py. Every figure here is the papers' own."""

from dataclasses import replace

from common.store.tables import Protocol, Row, Table, sweep


def figures(columns: str, *values: float) -> dict[str, float]:
    return dict(zip(columns.split(), values, strict=True))


# PPFS-YOLO. What it calls GFLOPs are multiply-adds.

CONTAINER = Protocol(
    data="the container set",
    training_images=3300,
    backgrounds=3300,
    weights="yolo12s.pt",
    settings={"validate_on": "test", "batch_size": 64, "image_size": 640, "epochs": 200},
    # Four batches of 16 make the same update. Table 4 repeats holes, and section 4.5 says that nothing does.
    equivalents={"batch_size": 16, "repeat": "Hole:2.3"},
    unknown="Its background images are not public, and it says only of YOLO12 what weights it starts from.",
)
KOLEKTOR = Protocol(
    data="KolektorSDD2",
    training_images=1998,
    settings={"validate_on": "val", "batch_size": 16, "image_size": 640, "epochs": 30},
    unknown="It starts from its container runs, so any departure of yours from those carries over.",
)

TABLE_8 = "parameters multiply_adds map50 map precision recall"
TABLE_6 = f"{TABLE_8} Dent Hole Rusty"  # with Table 7's AP50 by class
PPFS_6 = [
    Row(label, source, paper=figures(TABLE_6, *values), pretrained=source in ("yolo12s", "ppfs_full"))
    for label, source, *values in [
        ("YOLO12s", "yolo12s", 9.23, 10.8, 52.51, 29.58, 63.77, 54.42, 58.61, 60.87, 38.04),
        ("YOLOv10n", "yolov10n", 2.27, 4.4, 46.55, 24.93, 58.04, 48.31, 50.10, 59.81, 29.73),
        ("YOLO11n", "yolo11n", 2.58, 3.3, 48.10, 25.20, 62.46, 47.03, 54.14, 56.88, 33.28),
        ("RT-DETR-l", "rtdetr_l", 32.00, 54.2, 52.49, 30.83, 68.27, 55.31, 57.06, 64.15, 36.27),
        ("YOLOv8s", "yolov8s", 11.13, 14.4, 52.56, 29.67, 66.33, 52.45, 54.32, 65.44, 37.93),
        ("PPFS-YOLO", "ppfs_full", 10.02, 12.5, 64.86, 37.49, 78.29, 64.82, 66.85, 83.06, 44.66),
    ]
]
PPFS_8 = [
    Row(label, source, paper=figures(TABLE_8, *values), pretrained=True)
    for label, source, *values in [
        ("YOLO12s", "yolo12s", 9.23, 10.8, 52.76, 30.65, 65.33, 53.86),
        ("+ FSF", "ppfs_fsf_only", 9.35, 11.1, 54.55, 31.88, 69.66, 53.92),
        ("+ FIM", "ppfs_fim_only", 9.91, 12.3, 53.71, 31.58, 66.65, 53.50),
        ("+ FSF + FIM, λ = 0", "ppfs_no_physics", 10.02, 12.5, 53.59, 31.00, 68.04, 52.64),
        ("PPFS-YOLO", "ppfs_full", 10.02, 12.5, 64.86, 37.49, 78.29, 64.82),
    ]
]
PPFS_9 = [replace(row, paper={"latency_ms": ms}) for row, ms in zip(PPFS_6, (14.3, 10.1, 8.7, 31.3, 6.2, 17.2))]
PPFS_10 = [
    Row(label, source, {"epochs": 30, "lr": 0.002}, figures("map50 map last_map50", *values), fine_tunes=True)
    for label, source, *values in [
        ("YOLO12s", "yolo12s", 95.6, 93.8, 92.6),
        ("PPFS-YOLO", "ppfs_full", 93.6, 91.9, 92.3),
    ]
]
# The paper shows its sweep only as a figure, so these values are our own.
PPFS_SWEEP = sweep(
    PPFS_8[-1],
    physics_weight=(0.1, 0.25, 1.0, 2.0),
    lr_boost=(1, 3, 10),
    gate_bias=(0, 0.5, 2),
    gamma=(0.01, 0.05, 0.2),
)
PPFS_FUTURE = [
    PPFS_8[-1],
    Row("adaptive λ", "ppfs_adaptive", pretrained=True),
    Row("second-order prior", "ppfs_curvature", pretrained=True),
]
PPFS_DISTILLED = [Row("YOLO12n", "yolo12s", {"scale": "n"}), Row("with a teacher", "distilled")]
PPFS_PLANNED = [
    Row("fast.py", "fast"),
    Row("+ FSF + FIM, λ = 0", "fast", {"fsf": True, "fim": True, "physics_weight": 0.0}),
    Row("+ FSF + FIM", "fast", {"fsf": True, "fim": True}),
]

# FF-MDE

NEU = Protocol(
    data="NEU-DET",
    training_images=1440,
    settings={"validate_on": "val", "batch_size": 4, "image_size": 640, "epochs": 100},
    unknown="Its splits are not public, and its image size is inferred from its FLOPs.",
)
GC10 = replace(NEU, data="GC10-DET", training_images=1836)

ABLATION = "precision recall map50 map parameters flops"
FFMDE_2_AND_3 = [
    ("1 RT-DETR-R18", "rtdetr_r18", (64.6, 59.5, 66.2, 40.9, 19.9, 57.0), (67.9, 50.1, 54.6, 27.7, 19.8, 57.0)),
    ("2 CEM", "ffmde_cem", (66.5, 62.1, 66.7, 41.1, 29.5, 57.2), (70.8, 49.8, 54.7, 26.1, 29.5, 57.3)),
    ("3 LOHCS", "ffmde_lohcs", (65.4, 61.3, 67.1, 40.6, 18.8, 54.7), (71.5, 48.5, 54.8, 26.9, 18.8, 54.8)),
    ("4 MFFN", "ffmde_mffn", (66.0, 62.4, 67.9, 40.7, 28.7, 53.8), (76.3, 52.3, 55.7, 27.0, 28.7, 53.8)),
    ("5 BBDES", "ffmde_bbdes", (63.0, 62.7, 66.7, 41.7, 19.9, 57.0), (73.1, 47.8, 54.9, 27.1, 19.9, 57.0)),
    ("6 AIFITSSA", "ffmde_tssa", (67.4, 63.6, 68.2, 41.2, 19.7, 57.1), (68.9, 54.2, 55.1, 27.8, 19.7, 57.1)),
    ("7 AtUP", "ffmde_atup", (62.3, 64.1, 68.3, 39.6, 20.5, 60.6), (71.4, 53.4, 56.3, 28.2, 20.5, 60.7)),
    ("8 MFFN, BBDES", "ffmde_mffn_bbdes", (67.7, 65.1, 68.1, 42.2, 28.7, 53.8), (76.1, 51.2, 56.0, 27.6, 28.7, 53.8)),
    ("9 MFFN, AIFITSSA", "ffmde_mffn_tssa", (71.6, 63.2, 68.6, 41.7, 28.5, 53.9), (68.5, 51.6, 55.3, 26.8, 28.6, 53.9)),
    ("10 MFFN, AtUP", "ffmde_mffn_atup", (66.8, 63.3, 69.0, 42.6, 28.9, 55.3), (69.9, 52.7, 56.8, 27.6, 29.0, 55.3)),
    (
        "11 MFFN, AIFITSSA, AtUP",
        "ffmde_mffn_tssa_atup",
        (68.9, 64.7, 69.2, 42.2, 28.8, 55.4),
        (74.5, 53.9, 57.1, 27.4, 28.8, 55.4),
    ),
    ("12 FF-MDE", "ffmde_full", (70.2, 65.3, 70.3, 42.5, 28.8, 55.4), (74.9, 54.7, 57.9, 28.0, 28.8, 55.4)),
]

DETECTORS = "map_small map_medium map_large map50 map flops parameters"
AT_ANOTHER_SIZE = "the paper's FLOPs seem to be multiply-adds, at another image size."
KNOWN_ROWS = [  # the others only take results files
    Row("RT-DETR-R18", "rtdetr_r18"),
    Row("FF-MDE", "ffmde_full"),
    Row("DEIM", "rtdetr_deim", note="ours is its method on RT-DETR-R18, and the paper's a network of half that size."),
    Row("YOLOv10-m", "yolov10m", ignores=("pretrained",)),
    Row("Faster R-CNN", "faster_rcnn", note=AT_ANOTHER_SIZE),
    Row("RetinaNet-R50", "retinanet_r50", note=AT_ANOTHER_SIZE),
    Row("GFL", note="in Table 4 the paper's FLOPs and parameters seem to have changed places."),
]
FFMDE_4_AND_5 = {
    "RT-DETR-R18": ((39.4, 36.7, 51.3, 66.2, 40.9, 57.0, 19.9), (23.6, 30.1, 32.4, 54.6, 27.7, 57.0, 19.9)),
    "FF-MDE": ((41.6, 37.2, 53.2, 70.3, 42.5, 55.4, 28.8), (25.6, 31.0, 30.3, 57.9, 28.0, 55.4, 28.8)),
    "DEIM": ((40.4, 35.8, 56.7, 65.3, 42.7, 24.9, 10.2), (23.8, 29.2, 33.8, 54.4, 27.8, 24.8, 10.1)),
    "YOLOv10-m": ((37.5, 38.6, 53.0, 69.8, 41.2, 64.0, 16.5), (24.6, 30.5, 27.0, 56.3, 26.9, 64.3, 16.1)),
    "Faster R-CNN": ((32.5, 34.4, 49.3, 59.1, 36.8, 134.7, 41.4), (30.3, 27.6, 19.5, 51.0, 26.5, 184.3, 41.4)),
    "RetinaNet-R50": ((32.7, 30.7, 46.7, 56.3, 35.1, 129.7, 36.4), (24.7, 18.6, 15.9, 52.4, 20.2, 184.2, 36.5)),
    "TOOD-R50": ((31.8, 34.6, 46.7, 56.3, 36.1, 123.2, 32.0), (27.8, 21.7, 13.2, 48.2, 22.0, 174.2, 32.0)),
    "Cascade R-CNN": ((33.0, 35.2, 49.6, 61.7, 37.4, 162.8, 69.2), (25.3, 31.2, 26.6, 53.7, 27.4, 212.3, 69.3)),
    "Dynamic Head": ((32.9, 34.7, 50.3, 64.2, 37.3, 68.2, 38.6), (26.1, 30.9, 25.3, 54.0, 27.2, 67.9, 38.5)),
    "DINO-4scale": ((33.8, 29.9, 39.2, 60.3, 33.4, 179.3, 47.4), (24.2, 16.4, 19.8, 47.2, 20.2, 241.6, 47.6)),
    "GFL": ((34.6, 33.3, 50.0, 64.4, 37.5, 32.2, 128.5), (23.5, 22.8, 14.8, 45.7, 21.0, 181.2, 32.3)),
    "RTMDet": ((32.1, 34.6, 48.9, 64.5, 36.7, 8.1, 4.9), (22.6, 28.7, 31.8, 54.0, 26.7, 8.0, 4.9)),
    "YOLO-X": ((37.2, 35.2, 48.1, 64.8, 38.7, 7.6, 5.0), (23.7, 24.6, 22.6, 45.4, 23.5, 7.6, 5.0)),
}


def ablation(data_set: int) -> list[Row]:
    return [Row(label, source, paper=figures(ABLATION, *both[data_set])) for label, source, *both in FFMDE_2_AND_3]


def detectors(data_set: int) -> list[Row]:
    known = {row.label: row for row in KNOWN_ROWS}
    return [
        replace(known.get(label, Row(label)), paper=figures(DETECTORS, *both[data_set]))
        for label, both in FFMDE_4_AND_5.items()
    ]


tables = {
    "ppfs-6": Table("PPFS-YOLO, Tables 6, 7 and 11: detectors on the container set", PPFS_6, CONTAINER),
    "ppfs-8": Table("PPFS-YOLO, Table 8: ablation on the container set", PPFS_8, CONTAINER),
    "ppfs-9": Table("PPFS-YOLO, Table 9: latency (the paper's is on an RTX 3090)", PPFS_9, trains=False),
    "ppfs-10": Table("PPFS-YOLO, Table 10: transfer to KolektorSDD2", PPFS_10, KOLEKTOR, scores_last=True),
    "ppfs-sweep": Table("PPFS-YOLO: sensitivity to λ, the rate's boost, the gate bias and γ", PPFS_SWEEP, CONTAINER),
    "ppfs-future": Table("PPFS-YOLO: two ideas from its future work", PPFS_FUTURE, CONTAINER),
    "ppfs-distilled": Table("Both papers' future work: a small model that learns from a large one", PPFS_DISTILLED),
    "ppfs-planned": Table("PPFS-YOLO's modules under our own recipe", PPFS_PLANNED),
    "ffmde-2": Table("FF-MDE, Table 2: ablation on NEU-DET", ablation(0), NEU),
    "ffmde-3": Table("FF-MDE, Table 3: ablation on GC10-DET", ablation(1), GC10),
    "ffmde-4": Table("FF-MDE, Table 4: detectors on NEU-DET", detectors(0), NEU),
    "ffmde-5": Table("FF-MDE, Table 5: detectors on GC10-DET", detectors(1), GC10),
}
tables["ppfs-7"] = tables["ppfs-11"] = tables["ppfs-6"]
