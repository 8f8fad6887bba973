"""The data-parallel strategies by name."""

from traincast.config.choices import StrategyName
from traincast.strategies.ddp import Ddp
from traincast.strategies.fsdp import Fsdp
from traincast.strategies.horovod import Horovod
from traincast.strategies.local_sgd import LocalSgd
from traincast.strategies.parameter_server import BytePs, ParameterServer
from traincast.strategies.strategy import Strategy

STRATEGIES: dict[StrategyName, type[Strategy]] = {
    "ddp": Ddp,
    "horovod": Horovod,
    "parameter-server": ParameterServer,
    "byteps": BytePs,
    "fsdp": Fsdp,
    "local-sgd": LocalSgd,
}
