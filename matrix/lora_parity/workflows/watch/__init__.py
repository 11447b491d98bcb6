"""Keeps a published table up to date: measures the releases that it lacks, and follows up what they broke."""

import tempfile
from pathlib import Path
from typing import Literal, TypedDict

from lora_parity.core.cache import Cache
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.files import PathArgument, user_path
from lora_parity.envs.wheels import PackageSources
from lora_parity.reports.feed import News
from lora_parity.runner import open_executor
from lora_parity.spec.load import Spec
from lora_parity.workflows.watch.breaks import BreakFollower
from lora_parity.workflows.watch.releases import WatchedRuns
from lora_parity.workflows.watch.site import Site


class NewsDocument(TypedDict):
    """One thing that broke or was fixed."""

    change: Literal["broke", "fixed"]
    title: str
    summary: str
    #: The ids of the two cells in the site's table, the older release's first.
    cells: list[str]
    #: The folders of its bisection and of its repro, from the site's folder, where the site has them.
    search: str | None
    repro: str | None


class WatchDocument(TypedDict):
    """What `watch` returns, and prints with --json."""

    site: str
    #: The labels of the runs that were added to the site.
    measured: list[str]
    #: The labels of those that a full disk, a lost network or the like prevented. The next `watch` tries them again.
    not_run: list[str]
    #: What the feed has gained.
    news: list[NewsDocument]


def watch(
    spec: Spec, out: PathArgument, *, redact: bool = False, keep: str = "records", listener: Listener | None = None
) -> WatchDocument:
    """Measures the spec's runs that the site in `out` lacks, bisects each new break, and publishes it all there.

    The site is whole after each run, so a call that is stopped loses little, and the next one goes on from there.
    """
    listener = listener or LogListener()
    site = Site(user_path(out), redact=redact, keep=keep, listener=listener)
    cache = Cache.default()
    with open_executor(spec.file, cache, listener) as executor:
        runs = WatchedRuns(spec, PackageSources(spec, cache, listener, refresh=False), executor, listener)
        lacking = runs.lacking_in(site.matrix)
        at_once = executor.unhindered_engines
        for start in range(0, len(lacking), at_once):
            with tempfile.TemporaryDirectory() as scratch:
                results = Path(scratch, "results")
                runs.measure(lacking[start : start + at_once], results)
                site.add(results)
        BreakFollower(spec, runs, site, listener).follow_new_breaks()
    site.write_feed()

    still_lacking = runs.lacking_in(site.matrix)
    return WatchDocument(
        site=str(site.folder),
        measured=[run.label for run in lacking if run not in still_lacking],
        not_run=[run.label for run in still_lacking],
        news=[_as_document(news) for news in site.news() if news.id not in site.announced],
    )


def _as_document(news: News) -> NewsDocument:
    return NewsDocument(
        change=news.step.change,
        title=news.title,
        summary=news.summary,
        cells=[news.step.older.id, news.step.newer.id],
        search=news.search_folder,
        repro=news.repro_folder,
    )
