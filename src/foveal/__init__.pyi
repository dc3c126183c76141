from .api import adapt as adapt
from .api import check as check
from .api import convert as convert
from .api import export as export
from .api import load as load
from .api import resume as resume
from .api import train as train
from .base.errors import Findings as Findings
from .base.errors import RunFailed as RunFailed
from .base.errors import UsageError as UsageError
from .engine.config import TrainConfig as TrainConfig
from .engine.folder import Run as Run
from .engine.task import Objective as Objective
from .engine.task import Stage as Stage
from .engine.task import Task as Task
from .engine.trainer import Trainer as Trainer
from .predict.classify import Classification as Classification
from .predict.dense import Detection as Detection
from .predict.dense import Detections as Detections
from .predict.dense import Instance as Instance
from .predict.dense import Instances as Instances
from .predict.dense import Segmentation as Segmentation
from .predict.outline import Outline as Outline
from .tasks.register.predict import Registration as Registration
from .workflows.model import Model as Model

__version__: str
