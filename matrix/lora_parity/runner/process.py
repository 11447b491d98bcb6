"""Prepares, starts and stops one run's engine as a process on this machine."""

import contextlib
import dataclasses
import re
from collections.abc import Callable
from pathlib import Path

from lora_parity.core import events
from lora_parity.core.events import Listener
from lora_parity.core.resources import SERVER
from lora_parity.envs.runtimes.base import Gpu
from lora_parity.envs.runtimes.ledger import in_use, trim
from lora_parity.runner.commands import command_caveat, refused_start
from lora_parity.runner.conversation import Conversation, heartbeat, let_clean_up
from lora_parity.runner.crashes import LONG_TAIL_BYTES, log_tail
from lora_parity.runner.engine_caches import share_engine_cache
from lora_parity.runner.gpu_allotment import allotted
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.programs import launch
from lora_parity.runner.scheduler import Host, ResourceRequest
from lora_parity.runner.setups import prepare, readable_paths, server_variables
from lora_parity_harness.protocol import Mailbox, Record, Setup, post
from lora_parity_harness.requests import AnyRequest

#: Threads that spin while they wait would starve another engine's. Their number, and so the rounding, stays the same.
VARIABLES_FOR_SHARED_CORES = {"OMP_WAIT_POLICY": "PASSIVE"}


def begin_log(run: Run, log: Path) -> None:
    """Makes a run's log empty, and says where it is."""
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_text("")
    events.log.info("%s: the log is %s", run.label, log)


class LocalProcess:
    """One run's engine on this machine. `worker.Process` explains its steps."""

    def __init__(
        self, plan: Plan, run: Run, log: Path, listener: Listener, on_prepared: Callable[[], None] = lambda: None
    ) -> None:
        assert run.lock
        self._plan = plan
        self._run = run
        self._lock = run.lock
        self._log = log
        self._listener = listener
        self._on_prepared = on_prepared
        #: All that `stop` gives back: the environment, the GPUs, the mailbox and the process itself.
        self._resources = contextlib.ExitStack()
        self._variables: dict[str, str] = {}
        self._setup: Setup | None = None
        self._conversation: Conversation | None = None
        #: What the engine has loaded, as far as only its log says so.
        self._loaded_by_log: dict[str, str] = {}

    def prepare(self) -> None:
        """Fetches the run's files and builds its environment."""
        plan = self._plan
        # This comes before the build, so that a missing API key is told at once.
        self._variables = self._run.env | server_variables(self._run)
        if self._setup is None:
            begin_log(self._run, self._log)
        self._resources.enter_context(in_use(plan.cache, plan.local_runtime, self._lock))
        self._setup = prepare(plan, self._run, self._lock, self._log, self._listener)
        cache_limit = plan.spec.file.cache_limit
        if cache_limit is not None:
            trim(plan.cache, cache_limit)
        self._on_prepared()

    def move_to(self, host: Host) -> None:
        """Sets the engine up to share the host's cores, if another may run beside it."""
        may_share = host.engines > 1 and not any(request.alone for request in host.running)
        if self._run.device == "cpu" and may_share:
            self._variables = VARIABLES_FOR_SHARED_CORES | self._variables

    def start(self) -> Record:
        """Starts the engine, and returns the record that says whether it came up."""
        gpus = self._take_gpus()
        share_engine_cache(self._plan, self._run, self._lock)
        self._conversation = self._launch(gpus)
        record = self._conversation.wait_for_start()
        share_engine_cache(self._plan, self._run, self._lock)
        self._read_attention_backend()

        # SGLang kills itself when its scheduler fails.
        if self._run.command and record.outcome == "crashed" and record.code in ("", "killed"):
            record = refused_start(self._run, record, log_tail(self._log, LONG_TAIL_BYTES)) or record
        caveat = self._run.kernels.caveat or self._run.subject.caveat or command_caveat(self._run)
        if caveat and record.outcome == "crashed" and record.code in ("", "killed"):
            # No adapter and no case has reached it yet, and it has never started like this for a user.
            reason = f"it doesn't start {caveat}, which may be this tool's doing: {record.reason}"
            return Record("skipped", reason=reason, code="cpu_limit")
        return record

    def _take_gpus(self) -> list[Gpu]:
        """Returns as many GPUs as the run needs, which are its own until it stops."""
        count = ResourceRequest.of(self._plan, self._run).gpus
        if not count:
            return []
        return self._resources.enter_context(allotted(self._plan.cache, count, self._listener))

    def _launch(self, gpus: list[Gpu]) -> Conversation:
        """Starts the harness's server in the run's environment, and doesn't wait for it."""
        plan = self._plan
        run = self._run
        assert self._setup
        mailbox = Mailbox(self._resources.enter_context(plan.cache.scratch()))
        free_shares = [gpu.free_share for gpu in gpus if gpu.free_share]
        post(mailbox.setup, dataclasses.replace(self._setup, free_share=min(free_shares, default=None)))
        program = launch(
            plan,
            self._lock,
            SERVER,
            [mailbox.folder],
            log=self._log,
            folder=mailbox.folder,
            readable=readable_paths(run, self._setup, self._variables),
            env=self._variables,
        )
        program = dataclasses.replace(program, gpu=bool(gpus), gpus=gpus, network=bool(run.url))
        self._resources.enter_context(heartbeat(mailbox))
        poll = self._resources.enter_context(plan.start(self._lock, program))
        if run.url:
            self._resources.callback(let_clean_up, mailbox)
        conversation = Conversation(mailbox, poll, self._log, plan.spec.file.timeout, on_cpu=run.device == "cpu")
        return self._resources.enter_context(contextlib.closing(conversation))

    def _read_attention_backend(self) -> None:
        """Notes which attention backend the engine chose on a GPU, if its log names one."""
        pattern = self._run.variant.engine_row.attention_line
        if self._run.device == "cuda" and pattern:
            backends = re.findall(pattern, log_tail(self._log, LONG_TAIL_BYTES))
            self._loaded_by_log = {"attention": backends[-1]} if backends else {}

    def ask(self, request: AnyRequest, title: str, on_progress: Callable[[int], None]) -> Record:
        """Returns the engine's answer. The request names its adapter, and the engine is given that one's folder."""
        assert self._conversation
        if request.adapter is not None:
            folder = self._run.adapters[request.adapter].folder()
            request = dataclasses.replace(request, adapter=str(folder))
        record = self._conversation.ask(request, title, on_progress)
        if not record.ok:
            return record
        return dataclasses.replace(record, loaded=record.loaded | self._loaded_by_log)

    def stop(self) -> None:
        """Ends the engine, and gives back all that it held."""
        self._conversation = None
        self._resources.close()
