from .api import adapt as adapt
from .api import check as check
from .api import compare as compare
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
from .predict.outline import Outline as Outline
from .predict.results import Classification as Classification
from .predict.results import Detection as Detection
from .predict.results import Detections as Detections
from .predict.results import Instance as Instance
from .predict.results import Instances as Instances
from .predict.results import Segmentation as Segmentation
from .tasks.register.predict import Registration as Registration
from .workflows.model import Model as Model

__version__: str
