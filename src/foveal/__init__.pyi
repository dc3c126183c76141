from .api import adapt as adapt
from .api import check as check
from .api import convert as convert
from .api import export as export
from .api import load as load
from .api import resume as resume
from .api import train as train
from .base.errors import RunFailed as RunFailed
from .base.errors import UsageError as UsageError
from .datasets.findings import Findings as Findings
from .engine.config import TrainConfig as TrainConfig
from .engine.folder import Run as Run
from .engine.task import Objective as Objective
from .engine.task import Stage as Stage
from .engine.task import Task as Task
from .engine.trainer import Trainer as Trainer
from .tasks.classify.predict import Classification as Classification
from .tasks.instances.predict import Instance as Instance
from .tasks.instances.predict import Instances as Instances
from .tasks.outline.predict import Outline as Outline
from .tasks.register.predict import Registration as Registration
from .tasks.saved import Model as Model
from .tasks.segment.predict import Segmentation as Segmentation

__version__: str
