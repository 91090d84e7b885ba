"""The only module that uses Snakemake's undocumented attributes. pyproject.toml bounds its version."""

import asyncio
import contextlib
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

from bertc.errors import UserError
from bertc.files import remove_path
from bertc.model.cores import count_physical_cores
from bertc.settings.config_file import format_suggestion
from bertc.settings.load import HOME, load_settings
from bertc.workflow.duration import describe_duration
from bertc.workflow.older_pretraining import check_older_pretraining
from bertc.workflow.preflight import run_preflight_checks
from bertc.workflow.run import WorkflowRun, configure_logging
from bertc.workflow.trainings import find_training_directories

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_QUERY_OPTIONS = (
    "dryrun", "dag", "rulegraph", "filegraph", "summary", "lint", "list_rules", "touch", "unlock",
)  # fmt: skip


@dataclass
class Invocation:
    """The state of one call of Snakemake, which the launcher and the Snakefile's handlers share."""

    layers: Sequence[Path] = ()
    """Config files with lower precedence than those in Snakemake's own options."""
    run: WorkflowRun | None = None
    """If given, it is used unchanged. Otherwise it is set when the Snakefile loads."""
    brief: bool = False
    workflow: Any = None
    """Snakemake's `Workflow`, once the Snakefile loads."""
    error: UserError | None = None
    stop_signal: int | None = None
    caller_processes: list[psutil.Process] = field(default_factory=lambda: psutil.Process().children())
    """The child processes that existed before the run. They receive no forwarded signal."""
    has_started: bool = False
    """Whether the run had any job to execute."""
    exit_stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """It holds the results directory's lock until Snakemake returns."""

    def get_pending_outputs(self) -> dict[Path, bool]:
        """Return each output in the job graph, with whether Snakemake would build it."""
        dag = self.workflow.dag
        return {Path(output): bool(dag.needrun(job)) for job in dag.jobs for output in job.output}

    def stop_jobs(self, signal_number: int) -> None:
        """Send a signal to the running jobs. Snakemake alone would wait until a training finishes."""
        self.stop_signal = self.stop_signal or signal_number
        if self.brief and self.run:
            self.run.record_error("The run was stopped. Run the same command to resume.")
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if {process, *process.parents()}.isdisjoint(self.caller_processes):
                    process.send_signal(signal_number)

    def cancel(self) -> None:
        """Stop a run from another thread than Snakemake's, which then has no signal handlers."""
        self.stop_jobs(signal.SIGINT)
        if scheduler := getattr(self.workflow, "scheduler", None):
            scheduler.exit_gracefully()


# Snakemake passes only strings to a Snakefile. This is bound for the duration of `run_snakemake`.
_INVOCATION: ContextVar[Invocation] = ContextVar("invocation")


def get_invocation() -> Invocation:
    """Return the argument of the enclosing `run_snakemake` call, or a new one under plain `snakemake`."""
    return _INVOCATION.get(Invocation())


def run_snakemake(invocation: Invocation, arguments: Sequence[str]) -> bool | None:
    """Run the workflow in this process. Return whether it succeeded, or None after a successful query.

    A `UserError` of the config or of a job is raised once Snakemake has returned.
    """
    if asyncio._get_running_loop():  # Snakemake can't start in an event loop's thread, such as a notebook's.
        with ThreadPoolExecutor(1) as pool:
            try:
                return pool.submit(run_snakemake, invocation, arguments).result()
            except KeyboardInterrupt:
                invocation.cancel()
                raise
    from snakemake import cli
    from snakemake.exceptions import print_exception

    # Jobs inherit file descriptor 1. The default, `sys.stdout` at Snakemake's import, may be closed by now.
    vars(sys.modules["snakemake.shell"])["STDOUT"] = None
    if Path("default").exists():  # Snakemake would load it as the workflow's profile.
        arguments = ["--workflow-profile", str(HOME / "profiles" / "default"), *arguments]
    # Suppress Snakemake's message about the profile that it found.
    with contextlib.redirect_stderr(io.StringIO()) as captured_stderr:
        try:
            parser, options = cli.parse_args(["--snakefile", str(HOME / "Snakefile"), *arguments])
        except SystemExit:
            print(captured_stderr.getvalue().strip().rpartition("\n")[2], file=sys.__stderr__)
            raise
    is_query = any(getattr(options, name) for name in _QUERY_OPTIONS) or (
        options.report and not options.report_after_run
    )
    # On a cluster, job output goes to the cluster's logs, so only Snakemake's output is visible.
    invocation.brief &= not is_query and not options.verbose and options.executor in (None, "local")
    with invocation.exit_stack as stack:
        _restore_process_state_on_exit(stack)
        snakemake_logger, log_filter = logging.getLogger("snakemake.logging"), partial(_is_shown, invocation)
        snakemake_logger.addFilter(log_filter)
        stack.callback(snakemake_logger.removeFilter, log_filter)
        stack.callback(_INVOCATION.reset, _INVOCATION.set(invocation))
        try:
            succeeded = cli.args_to_api(options, parser)
        except Exception as error:
            print_exception(error)
            succeeded = False
    if invocation.error:
        raise invocation.error
    if succeeded and options.dryrun and options.executor == "local" and invocation.run:
        _print_duration_estimate(invocation.run, invocation.workflow)
    return None if is_query and succeeded else bool(succeeded)


def _restore_process_state_on_exit(stack: contextlib.ExitStack) -> None:
    """Make `stack` undo a run's changes to the module path, the log level and the signal handlers."""
    stack.callback(setattr, sys, "path", sys.path)
    sys.path = sys.path.copy()
    stack.callback(logging.getLogger("bertc").setLevel, logging.getLogger("bertc").level)
    for signal_number, handler in _get_signal_handlers().items():
        stack.callback(signal.signal, signal_number, handler)


@contextlib.contextmanager
def _report_user_error(invocation: Invocation) -> Iterator[None]:
    """Store a `UserError` for `run_snakemake` to raise. Under plain `snakemake`, print it and exit."""
    try:
        yield
    except UserError as error:
        invocation.error = error
        if _INVOCATION.get(None):
            raise
        print(f"Error: {error}", file=sys.stderr, flush=True)
        invocation.exit_stack.close()
        os._exit(1)  # Snakemake would print its own traceback even for SystemExit.


def load_run(invocation: Invocation, workflow: Any) -> WorkflowRun:
    """Return the run of the merged config files. Snakemake's merge would combine two sources into one."""
    invocation.workflow = workflow
    with _report_user_error(invocation):
        if workflow.remote_exec:
            invocation.run = WorkflowRun.load_frozen(Path("results"))
        elif not invocation.run:
            files = [*invocation.layers, *map(Path, workflow.overwrite_configfiles)]
            invocation.run = WorkflowRun.from_settings(
                load_settings(*files, _parse_nulls(workflow.config_settings.config))
            )
    # Snakemake copies `config` into every script, and a source's URL may contain an access token.
    workflow.config.clear()
    workflow.config.update(results=str(invocation.run.results))
    return invocation.run


def register_target_aliases(
    invocation: Invocation, workflow: Any, aliases: Mapping[str, str], outdated: Sequence[str]
) -> None:
    """Resolve requested targets to outputs through `aliases`, and reject an unknown one with a suggestion.

    An `outdated` output is rebuilt only if a target depends on it. --forcerun would also make it a target.
    """
    prepare_dag = workflow._prepare_dag

    def resolve_target(target: str) -> str:
        assert invocation.run
        rules = [rule.name for rule in workflow.rules if not rule.has_wildcards()]
        for name, path in aliases.items():
            if Path(target).resolve() in (Path(name).resolve(), Path(path).resolve()):
                return path
        if target in rules or any(str(key) in Path(target).parts for key in invocation.run.keys.all):
            return target
        hint = format_suggestion(target, [*rules, *aliases])
        target_list = "" if hint.startswith("The") else f" The targets are: {', '.join([*rules, *aliases])}."
        raise UserError(f"This config makes no {target}. {hint}{target_list}")

    @_report_user_error(invocation)
    def prepare_dag_with_aliases(*arguments: Any, **options: Any) -> None:
        dag_settings = workflow.dag_settings
        if not workflow.remote_exec:
            dag_settings.targets = frozenset(map(resolve_target, map(str, dag_settings.targets)))
            dag_settings.forcerun = frozenset(
                requested if workflow.is_rule(requested) else resolve_target(requested)
                for requested in dag_settings.forcerun
            )
        prepare_dag(*arguments, **options)
        workflow.dag.forcefiles.update(outdated)

    workflow._prepare_dag = prepare_dag_with_aliases


def on_start(invocation: Invocation, run: WorkflowRun, workflow: Any) -> None:
    """Handle Snakemake's `onstart` event."""
    with _report_user_error(invocation):
        _start_run(invocation, run, workflow)


def _start_run(invocation: Invocation, run: WorkflowRun, workflow: Any) -> None:
    """Acquire the lock, run the preflight checks, and freeze the settings for the jobs."""
    configure_logging()
    invocation.exit_stack.enter_context(run.acquire_lock())
    rules = [job.rule.name for job in workflow.dag.needrun_jobs() if not job.rule.norun]
    on_cluster = workflow.non_local_exec
    run.forced = [rule.name for rule in workflow.dag.forcerules]
    check_older_pretraining(run, set(rules))
    run_preflight_checks(run, set(rules), on_cluster)
    if {"tokens", "pretrain"} & set(rules):
        # This marks the training directories of 0.2.0 before the inputs that name them are rebuilt.
        keys = run.keys
        find_training_directories(
            run, [key for key in (keys.pretrain, keys.further, *keys.further_on_task.values()) if key]
        )
    run.jobs = len(rules) - rules.count("result")
    if not on_cluster:
        _print_duration_estimate(run, workflow)
    run.pid, run.brief, invocation.has_started = None if on_cluster else os.getpid(), invocation.brief, True
    run.write_state_files()
    if on_cluster:
        (run.state_directory / "on_cluster").touch()
    else:
        invocation.exit_stack.callback(remove_path, run.state_directory / "run.json")
    _install_signal_forwarding(invocation)


def _print_duration_estimate(run: WorkflowRun, workflow: Any) -> None:
    run.forced = [rule.name for rule in workflow.dag.forcerules]
    jobs = workflow.dag.needrun_jobs(exclude_finished=False)
    output_directories = {Path(output).parts[-3:-1] for job in jobs for output in job.output}
    keys = [key for key in run.keys.all if (key.name, str(key)) in output_directories]
    if line := describe_duration(run, keys, min(workflow.cores, count_physical_cores())):
        print(line, file=sys.stderr, flush=True)


def on_success(run: WorkflowRun) -> None:
    """Handle Snakemake's `onsuccess` event: delete the run's temporary state files."""
    for state_file in ("forced", "on_cluster", "run.json"):
        remove_path(run.state_directory / state_file)


def on_error(invocation: Invocation, run: WorkflowRun) -> None:
    """Handle Snakemake's `onerror` event: report a job's error last, after Snakemake's long report."""
    if run.pid:
        remove_path(run.state_directory / "run.json")
    if message := run.read_error():
        with _report_user_error(invocation):
            raise UserError(message)


def _is_shown(invocation: Invocation, record: logging.LogRecord) -> bool:
    """Return whether to show Snakemake's `record`. A brief run shows only errors that no job reported."""
    if record.levelno < logging.ERROR:
        return not invocation.brief
    is_reported = (
        invocation.brief and invocation.has_started and invocation.run and invocation.run.read_error()
    )
    return not (is_reported or invocation.error)


def _get_signal_handlers() -> dict[int, Any]:
    """Return the handlers of SIGINT and SIGTERM that this thread can replace and restore."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {int(number): signal.getsignal(number) for number in _STOP_SIGNALS if is_main_thread}
    return {number: handler for number, handler in handlers.items() if handler is not None}


def _install_signal_forwarding(invocation: Invocation) -> None:
    """Forward SIGINT and SIGTERM to the jobs, before the current handlers receive them."""
    if invocation.stop_signal:
        raise UserError("The run was stopped before its first job.")
    handlers = _get_signal_handlers()

    def forward_signal(signal_number: int, frame: FrameType | None) -> None:
        invocation.stop_jobs(signal_number)
        handlers[signal_number](signal_number, frame)

    for signal_number, handler in handlers.items():
        if callable(handler):
            signal.signal(signal_number, forward_signal)


def _parse_nulls(value: Any) -> Any:
    """Return `value` with each "null" replaced by None. Values nested in --config arrive as strings."""
    if isinstance(value, Mapping):
        return {name: _parse_nulls(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_parse_nulls(item) for item in value]
    return None if value == "null" else value
