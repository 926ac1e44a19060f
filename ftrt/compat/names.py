"""Where each of torchft's names lives in ftrt: `module`, or `module:name` if it differs."""


def _from(module: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), module)


_GROUPS = _from(
    "ftrt.comm",
    "ProcessGroupGloo ProcessGroupNCCL ProcessGroupXCCL "
    "ProcessGroupBabyGloo ProcessGroupBabyNCCL ProcessGroupBabyXCCL",
)
_COORDINATION = _from(
    "ftrt.coord",
    "LighthouseClient LighthouseServer ManagerClient ManagerServer "
    "Quorum QuorumMember QuorumResult Timestamp",
)
_HELPERS = "ftrt.compat.helpers"

MODULES: dict[str, dict[str, str]] = {
    "torchft": _GROUPS
    | _from("ftrt", "DistributedDataParallel DistributedSampler Manager Optimizer"),
    "torchft._torchft": _COORDINATION | {"lighthouse_main": "ftrt.lighthouse:main"},
    "torchft.checkpointing": _from("ftrt.ckpt", "CheckpointTransport HTTPTransport"),
    "torchft.checkpointing.http_transport": _from("ftrt.ckpt", "HTTPTransport"),
    "torchft.checkpointing.pg_transport": _from("ftrt.ckpt", "PGTransport"),
    "torchft.checkpointing.transport": _from("ftrt.ckpt", "CheckpointTransport"),
    "torchft.collectives": _from(
        "ftrt.comm",
        "allocate_reduce_scatter_output allreduce_quantized get_padded_sizes "
        "reduce_scatter_quantized",
    ),
    "torchft.coordination": _COORDINATION,
    "torchft.data": _from("ftrt", "DistributedSampler"),
    "torchft.ddp": {
        "DistributedDataParallel": "ftrt",
        "PureDistributedDataParallel": "ftrt:DistributedDataParallel",
    },
    "torchft.futures": _from(_HELPERS, "context_timeout future_timeout future_wait stream_timeout"),
    "torchft.local_sgd": _from("ftrt", "DiLoCo LocalSGD") | _from(_HELPERS, "extract_local_tensor"),
    "torchft.manager": _from("ftrt", "Manager WorldSizeMode")
    | {"ExceptionWithTraceback": "ftrt.train.step:StepError"},
    "torchft.multiprocessing": {"_MonitoredPipe": f"{_HELPERS}:MonitoredPipe"},
    "torchft.optim": {"OptimizerWrapper": "ftrt:Optimizer"},
    "torchft.otel": _from("ftrt.telemetry", "setup_logger"),
    "torchft.parameter_server": _from("ftrt.comm", "ParameterServer"),
    "torchft.process_group": _GROUPS
    | _from(
        "ftrt.comm",
        "ErrorSwallowingProcessGroupWrapper ManagedProcessGroup ProcessGroup ProcessGroupDummy "
        "ProcessGroupWrapper",
    )
    | {
        "FakeProcessGroupWrapper": "ftrt.comm.fake",
        "ProcessGroupBaby": "ftrt.comm.baby",
        "create_store_client": _HELPERS,
    },
    "torchft.work": {"_DummyWork": f"{_HELPERS}:finished_work"},
}

CONSTANTS: dict[str, dict[str, str]] = {
    "torchft.local_sgd": {"USE_BUCKETIZATION_ENV": "TORCHFT_USE_BUCKETIZATION"},
    "torchft.manager": {
        f"{name}_ENV": f"TORCHFT_{name}"
        for name in (
            "CONNECT_TIMEOUT_SEC",
            "MANAGER_PORT",
            "QUORUM_RETRIES",
            "QUORUM_TIMEOUT_SEC",
            "TIMEOUT_SEC",
        )
    },
}
