"""The built-in tasks: a folder and a row for each."""

from foveal.base.errors import UsageError, nearest
from foveal.datasets import ClassTableSettings, Need
from foveal.predict.options import (
    DenseOptions,
    ObjectPredictFlags,
    OutlineEvalFlags,
    OutlinePredictFlags,
    SegmentOptions,
)
from foveal.recipe.config import InstancesConfig, SegmentConfig
from foveal.recipe.spec import Lazy, TaskSpec
from foveal.report.verdict import Meaning
from foveal.tasks.classify.config import ClassifyConfig
from foveal.tasks.detect.config import DetectConfig, DetectEvalFlags
from foveal.tasks.keypoints.config import KeypointsConfig, KeypointsEvalFlags
from foveal.tasks.outline.config import OutlineConfig
from foveal.tasks.register.config import RegisterConfig, RegisterEvalFlags, RegisterPredictFlags

_QUICK_DEMO = {"pretrained": False, "minutes": 0.9}
"""A demo downloads nothing, and ends within a minute."""

_TOP1 = Meaning("top1", "accuracy", "It gives the right class for {top1:.1%} of images.", ".1%")
_MAP = Meaning("map", "mean AP", "Its classes have a mean AP of {map:.2f} and an F1 of {f1:.2f}, where 1 is perfect.")
_BOX_AP = Meaning(
    "box_ap",
    "box AP",
    "It finds {recall:.0%} of the objects, and {precision:.0%} of its boxes are right. Its box AP is {box_ap:.2f}.",
)
_KEYPOINT_AP = Meaning(
    "keypoint_ap",
    "keypoint AP",
    "It finds {recall:.0%} of the objects, and half of their points within {median_error_px:.1f} px. "
    "Its keypoint AP is {keypoint_ap:.2f}.",
    needs=("median_error_px",),
)
_FEW_KEYPOINTS = Meaning(
    "keypoint_ap", "keypoint AP", "It finds {recall:.0%} of the objects. Its keypoint AP is {keypoint_ap:.2f}."
)
_MIOU = Meaning(
    "miou", "mean IoU", "It gives the right class for {pixel_accuracy:.1%} of pixels. Its mean IoU is {miou:.2f}."
)
_MASK_AP = Meaning(
    "mask_ap",
    "mask AP",
    "Out of 1, it scores {mask_ap50:.2f} at finding objects, and {mask_ap:.2f} at fitting their masks (mask AP).",
)
_IOU = Meaning("iou", "IoU", "Its polygons overlap the true outlines by {iou:.1%} on average (IoU).", ".1%")
_RECALL = Meaning("recall", "recall", "It aligns {recall:.0%} of pairs correctly (recall).", ".0%")

_SPECS = (
    TaskSpec(
        name="classify",
        summary="image to class",
        config=ClassifyConfig,
        need=Need.CLASSES,
        network=Lazy("foveal.tasks.classify.model:Classifier"),
        task=Lazy("foveal.tasks.classify.task:ClassifyTask"),
        predictor=Lazy("foveal.predict.classify:ClassifyPredictor"),
        scoring=Lazy("foveal.tasks.classify.scoring:ClassifyScoring"),
        demo_data=Lazy("foveal.datasets.generated:write_class_folders"),
        demo_settings=_QUICK_DEMO | {"size": 48, "crop": 0.8},
        eval_flags=ClassTableSettings,
        meanings=(_TOP1, _MAP),
        is_auditable=True,
    ),
    TaskSpec(
        name="detect",
        summary="image to a box, class and score for each object",
        config=DetectConfig,
        need=Need.BOXES,
        network=Lazy("foveal.recipe.boxes.network:BoxNetwork"),
        task=Lazy("foveal.tasks.detect.task:DetectTask"),
        predictor=Lazy("foveal.predict.dense:DetectPredictor"),
        scoring=Lazy("foveal.recipe.boxes.scoring:BoxScoring"),
        demo_data=Lazy("foveal.datasets.generated:write_scenes"),
        rotated_demo_data=Lazy("foveal.datasets.generated:write_harbours"),
        demo_settings=_QUICK_DEMO | {"model": "resnet10t"},
        eval_flags=DetectEvalFlags,
        predict_flags=ObjectPredictFlags,
        meanings=(_BOX_AP,),
        is_auditable=True,
    ),
    TaskSpec(
        name="keypoints",
        summary="image to a box, class and named points for each object",
        config=KeypointsConfig,
        need=Need.KEYPOINTS,
        network=Lazy("foveal.tasks.keypoints.network:KeypointNetwork"),
        task=Lazy("foveal.tasks.keypoints.task:KeypointsTask"),
        predictor=Lazy("foveal.predict.keypoints:KeypointPredictor"),
        scoring=Lazy("foveal.tasks.keypoints.scoring:KeypointScoring"),
        demo_data=Lazy("foveal.tasks.keypoints.demo:write_beetles"),
        demo_settings=_QUICK_DEMO | {"model": "resnet10t"},
        eval_flags=KeypointsEvalFlags,
        predict_flags=ObjectPredictFlags,
        meanings=(_KEYPOINT_AP, _FEW_KEYPOINTS),
    ),
    TaskSpec(
        name="segment",
        summary="image to the class of each pixel",
        config=SegmentConfig,
        need=Need.PIXELS,
        network=Lazy("foveal.recipe.dense.network:DenseNetwork"),
        task=Lazy("foveal.tasks.segment.task:SegmentTask"),
        predictor=Lazy("foveal.predict.dense:SegmentPredictor"),
        scoring=Lazy("foveal.tasks.segment.scoring:SegmentScoring"),
        demo_data=Lazy("foveal.datasets.generated:write_scenes"),
        demo_settings=_QUICK_DEMO | {"model": "resnet10t"},
        eval_flags=DenseOptions,
        predict_flags=SegmentOptions,
        meanings=(_MIOU,),
        is_auditable=True,
    ),
    TaskSpec(
        name="instances",
        summary="image to a mask, class and score for each object",
        config=InstancesConfig,
        need=Need.MASKS,
        network=Lazy("foveal.tasks.instances.model:InstanceNetwork"),
        task=Lazy("foveal.tasks.instances.task:InstancesTask"),
        predictor=Lazy("foveal.predict.dense:InstancesPredictor"),
        scoring=Lazy("foveal.tasks.instances.scoring:InstancesScoring"),
        demo_data=Lazy("foveal.datasets.generated:write_scenes"),
        demo_settings=_QUICK_DEMO | {"model": "resnet10t"},
        eval_flags=DenseOptions,
        predict_flags=ObjectPredictFlags,
        meanings=(_MASK_AP,),
        is_auditable=True,
    ),
    TaskSpec(
        name="outline",
        summary="image and box to an editable polygon",
        config=OutlineConfig,
        need=Need.MASKS,
        has_classes=False,
        network=Lazy("foveal.tasks.outline.network:build_network"),
        task=Lazy("foveal.tasks.outline.task:OutlineTask"),
        predictor=Lazy("foveal.predict.outline:OutlinePredictor"),
        scoring=Lazy("foveal.tasks.outline.scoring:OutlineScoring"),
        demo_data=Lazy("foveal.datasets.generated:write_scenes"),
        demo_settings=_QUICK_DEMO,
        eval_flags=OutlineEvalFlags,
        predict_flags=OutlinePredictFlags,
        inputs="YOUR_IMAGES --boxes BOXES.json",
        meanings=(_IOU,),
    ),
    TaskSpec(
        name="register",
        summary="two point clouds to the rigid transform between them",
        config=RegisterConfig,
        need=None,
        has_classes=False,
        check=Lazy("foveal.tasks.register.check:check"),
        network=Lazy("foveal.tasks.register.network:OverlapNetwork"),
        task=Lazy("foveal.tasks.register.task:RegisterTask"),
        predictor=Lazy("foveal.tasks.register.predict:RegisterPredictor"),
        scoring=Lazy("foveal.tasks.register.scoring:RegisterScoring"),
        demo_data=Lazy("foveal.tasks.register.demo:write_data"),
        demo_settings={"minutes": 0.9, "cells": 1200, "width": 16},
        eval_flags=RegisterEvalFlags,
        predict_flags=RegisterPredictFlags,
        inputs="SOURCE TARGET",
        meanings=(_RECALL,),
    ),
)
TASKS = {spec.name: spec for spec in _SPECS}


def task_named(name: str) -> TaskSpec:
    if name not in TASKS:
        raise UsageError(f"There is no task {name!r}. The tasks are {', '.join(TASKS)}.{nearest(name, TASKS)}")
    return TASKS[name]
