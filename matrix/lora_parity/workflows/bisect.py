"""Finds the release or commit of one package at which the answers change."""

import contextlib
import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path

from lora_parity.core.cache import Cache
from lora_parity.core.checks import needs_weights
from lora_parity.core.engines import engine_type, families, serving_packages
from lora_parity.core.errors import InputError, JobError
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.files import PathArgument, user_path
from lora_parity.core.packages import package_name
from lora_parity.envs.history import History, commits_between, releases_between, repository_url
from lora_parity.envs.wheels import PackageSources
from lora_parity.results.folder import check_writable
from lora_parity.results.searches import Search, SearchResult
from lora_parity.runner import open_executor
from lora_parity.runner.plan import Run
from lora_parity.spec.load import Spec
from lora_parity.spec.variants import Variant
from lora_parity.spec.versions import check_address, short_label
from lora_parity.workflows.search.ends import SearchEnds, symptom_between
from lora_parity.workflows.search.history import HistorySearch
from lora_parity.workflows.search.rerun import BoundarySide, rerun_command
from lora_parity.workflows.search.session import SearchSession
from lora_parity.workflows.search.symptoms import Crash, Difference, OtherAnswers, Symptom
from lora_parity.workflows.search.variant import variant_to_search

PACKAGE_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?")
#: A new release of one of these can change a prompt's tokens.
TOKENIZING_PACKAGES = ("transformers", "tokenizers")
CAME_AND_WENT = "A fault that came and went between two equal probes can be missed; `--exhaustive` tries every release."
ONLY_TOKENS = "The ends differ at `tokens`, the lowest rung, so no other check was run. `--all` runs them."


@dataclass(frozen=True)
class BisectOptions:
    """What `bisect` is asked. Making one raises InputError if an option is malformed, or lacks one that it needs."""

    out: Path
    package_as_given: str
    #: The two ends are releases, or commits if there is a `repo`.
    good: str
    bad: str
    #: It says whether to look for every boundary, and not just follow one failure to the first.
    every: bool
    #: It says whether to try every release. `every` is then true too.
    exhaustive: bool
    #: It says whether to look for a crash, and not for other answers.
    crash: bool
    #: If it is set, the spec's other adapters are left out.
    adapter: str | None
    repo: str | None
    #: It is the address of each commit's wheel, with `{commit}` in it.
    wheel_url: str | None
    refresh: bool

    def __post_init__(self) -> None:
        if not PACKAGE_NAME.fullmatch(self.package_as_given):
            raise InputError(f"--package: `{self.package_as_given}` is not a package's name.")
        if not self.wheel_url:
            return
        if not self.repo:
            raise InputError("--wheel-url gives each commit's wheel, so it needs --repo for the history.")
        if "{commit}" not in self.wheel_url or not self.wheel_url.startswith("http"):
            raise InputError("--wheel-url must be an http or https address with `{commit}` in it.")
        try:
            check_address(self.wheel_url)
        except ValueError as error:
            raise InputError(f"--wheel-url: {error}") from error

    @property
    def package(self) -> str:
        """It is the package's name as indexes and locks spell it."""
        return package_name(self.package_as_given)


def bisect(
    spec: Spec,
    out: PathArgument,
    *,
    package: str,
    good: str,
    bad: str,
    every: bool = False,
    exhaustive: bool = False,
    crash: bool = False,
    adapter: str | None = None,
    repo: str | None = None,
    wheel_url: str | None = None,
    refresh: bool = False,
    listener: Listener | None = None,
) -> SearchResult:
    """Finds the release of a package, or with `repo` the commit, at which the answers change.

    `every` looks for every boundary, and `exhaustive` does so by trying every release.
    """
    options = BisectOptions(
        out=user_path(out),
        package_as_given=package,
        good=good,
        bad=bad,
        every=every or exhaustive,
        exhaustive=exhaustive,
        crash=crash,
        adapter=adapter,
        repo=repo,
        wheel_url=wheel_url,
        refresh=refresh,
    )
    return _bisect(spec, options, listener or LogListener())


def _bisect(spec: Spec, options: BisectOptions, listener: Listener) -> SearchResult:
    package = options.package
    check_writable(options.out)
    wheel_urls = {package: options.wheel_url} if options.wheel_url else None
    package_sources = PackageSources(spec, Cache.default(), listener, refresh=options.refresh, wheel_urls=wheel_urls)
    variant = variant_to_search(spec, package_sources, listener, [package])
    _refuse_unused_engine(spec, variant, package)
    if options.repo:
        _refuse_commits_of_programs(variant, package)
    history = _history(options, package_sources)
    good_variant = variant.pinning({package: history.value(history.points[0])})
    bad_variant = variant.pinning({package: history.value(history.points[-1])})

    with open_executor(spec.file, package_sources.cache, listener, refresh=options.refresh) as executor:

        def measure_ends(spec: Spec) -> _Bisection:
            end_variants = [good_variant, bad_variant]
            session = SearchSession(spec, end_variants, package_sources, executor, listener, options.adapter)
            return _Bisection(options, session, history, good_variant)

        on_tokens = None
        if _worth_trying_tokens_first(spec, variant, options):
            # If the ends agree on their tokens, or can't be compared on them, all the checks are tried.
            with contextlib.suppress(JobError):
                on_tokens = measure_ends(dataclasses.replace(spec, checks=["tokens"]))
        if on_tokens:
            return on_tokens.carry_out(first_notes=[ONLY_TOKENS])
        return measure_ends(spec).carry_out(first_notes=[])


def _refuse_unused_engine(spec: Spec, variant: Variant, package: str) -> None:
    """Raises InputError for an engine that the entry doesn't run. It would take gigabytes and show nothing."""
    if package in serving_packages() and package != variant.package:
        cause = f"a search varies this entry, which runs {variant.engine}, not {package}. Put an entry for it first."
        raise spec.document.error(variant.loaded_entry.place, cause)


def _refuse_commits_of_programs(variant: Variant, package: str) -> None:
    programs = families()[variant.family].programs
    if programs and package in (variant.package, programs.converter):
        raise InputError(f"--repo: this tool builds no commit of {package}. Give two releases as --good and --bad.")


def _history(options: BisectOptions, package_sources: PackageSources) -> History:
    if options.repo:
        repository = package_sources.wheels.repository(repository_url(options.repo))
        return commits_between(repository, options.package, options.good, options.bad)
    return releases_between(package_sources.index, options.package, options.good, options.bad)


def _worth_trying_tokens_first(spec: Spec, variant: Variant, options: BisectOptions) -> bool:
    """Returns whether `tokens`, the lowest check, may settle the search before torch has to be installed."""
    if options.every or options.crash or options.package not in TOKENIZING_PACKAGES:
        return False
    engines = list(variant.loaded_entry.entry.engine)
    if spec.reference:
        engines += spec.reference.entry.engine
    if not all(engine_type(engine).training_library for engine in engines):
        return False
    return "tokens" in spec.checks and needs_weights(spec.checks)


class _Bisection:
    """A bisection whose two ends have been measured."""

    def __init__(self, options: BisectOptions, session: SearchSession, history: History, good_variant: Variant) -> None:
        """Measures both ends, and settles the symptom to follow. Raises JobError if there is none."""
        self._options = options
        self._session = session
        self._history = history
        planner = session.planner
        good = planner.add(good_variant, f"{history.package} {short_label(history.value(history.points[0]))}")
        session.start()
        failure = session.measure(good, session.full_scope).failure
        if failure or good.lock is None:
            raise JobError(f"The good end, {good.label}, can't run: {failure}")
        request = planner.request(good_variant)
        holding_good_packages = planner.resolver.holding(request, good.lock, request)
        self._history_search = HistorySearch(session, history, holding_good_packages, good)
        self._ends = SearchEnds(good, self._history_search.run(history.points[-1]), have_names=True)
        self._symptom = self._choose_symptom()

    def _choose_symptom(self) -> Symptom:
        options = self._options
        if not options.exhaustive:
            return symptom_between(self._session, self._ends, crash=options.crash, follow_one=not options.every)
        # What came and went doesn't show at the ends, so they can't narrow the checks.
        scope = self._session.answerable_scope(self._ends.good)
        if options.crash:
            return Crash(self._session, scope)
        return OtherAnswers(self._session, scope)

    def carry_out(self, first_notes: list[str]) -> SearchResult:
        """Searches between the ends, and writes the result folder."""
        options = self._options
        points = self._history.points
        findings = self._history_search.search(
            self._symptom, self._rerun_command, every=options.every, exhaustive=options.exhaustive
        )
        notes = [*first_notes, *findings.notes]
        if not options.every:
            notes += self._notes_on_other_boundaries(findings.first_changed)
        elif len(findings.probes) < len(points):
            notes.append(CAME_AND_WENT)
        search = Search(
            job="bisect",
            good=points[0],
            bad=points[-1],
            checks=list(self._symptom.scope.checks),
            adapters=list(self._symptom.scope.adapters),
            tried=findings.probes,
            pin=findings.pin,
            remove=[],
            notes=notes,
            package=options.package,
            candidates=len(points),
        )
        return self._session.write(options.out, search, findings.boundaries)

    def _rerun_command(self, good: BoundarySide, bad: BoundarySide, difference: Difference) -> str:
        options = self._options
        arguments = ["--package", options.package, "--good", good.point, "--bad", bad.point]
        if options.repo:
            arguments += ["--repo", options.repo]
        if options.wheel_url:
            arguments += ["--wheel-url", options.wheel_url]
        return rerun_command(self._session, "bisect", arguments, difference)

    def _notes_on_other_boundaries(self, first_changed: Run | None) -> list[str]:
        """Returns a note for each difference between the ends that the boundary that was followed doesn't explain."""
        if not first_changed or self._options.crash:
            return []
        notes = []
        for difference in self._symptom.differences(first_changed, self._ends.bad):
            notes.append(
                f"{first_changed.label} still differs from the bad end at `{difference.check}`, so another boundary "
                "lies between them. `--all` finds every one."
            )
        for adapter in self._session.full_scope.adapters:
            was_followed = adapter in self._symptom.scope.adapters
            if not was_followed and self._session.differ(self._ends.good, self._ends.bad, adapter):
                notes.append(f"The ends differ for adapter {adapter} too. `--adapter` or `--all` searches for that.")
        return notes
