"""Makes the subject of each of a spec's entries, once and before any run is planned. It alone chooses the kind."""

import dataclasses
from collections.abc import Callable, Sequence

from lora_parity.core.events import Listener
from lora_parity.models.fetch import Source, Sources
from lora_parity.models.saved_processors import shared_processor
from lora_parity.models.saved_tokenizers import shared_tokenizer
from lora_parity.runner.plan import Plan
from lora_parity.runner.subject import Subject
from lora_parity.runner.subjects.fitting import ONLY_AS_MINIATURE, why_unfit
from lora_parity.runner.subjects.gguf import with_gguf_exports
from lora_parity.runner.subjects.merged import with_merged_exports
from lora_parity.runner.subjects.miniature_maker import MiniatureMaker
from lora_parity.spec.load import LoadedEntry, Spec, Synthetic
from lora_parity.spec.locations import Location
from lora_parity.spec.variants import Variant


class Subjects:
    """The subjects of some variants, of which the first is the reference.

    `current_plan` is first called for the machine and the device, while it has no runs. Files are fetched or made only
    when an engine needs them. By then the plan has the reference's environment, which making them may take.
    With `lenient`, a model that can't be run here fails its runs, and not the plan.
    """

    def __init__(
        self,
        variants: Sequence[Variant],
        sources: Sources,
        current_plan: Callable[[], Plan],
        listener: Listener,
        *,
        lenient: bool,
    ) -> None:
        spec = current_plan().spec
        make: Callable[[LoadedEntry, Source], Subject]
        if spec.file.miniature:
            make = MiniatureMaker(spec, variants, sources, listener, current_plan).subject
        else:
            make = _RealMaker(current_plan(), variants[0], sources, listener, lenient=lenient).subject
        # An entry can't be hashed, and two that are equal in all but their files can stand at one place in the spec.
        self._entries = {id(variant.loaded_entry): variant.loaded_entry for variant in variants}
        saved = None
        if spec.subject.tokenizer is None:
            saved, notes = shared_tokenizer(spec.subject, sources, current_plan().cache)
            for note in notes:
                current_plan().cache.memory.note(listener, note)
        processor = shared_processor(spec.subject, sources) if spec.has_images else None
        self._subjects = {}
        for key, entry in self._entries.items():
            # A server with a command of the user's gets no tokenizer but the one that this names.
            tokenizer = entry.subject.tokenizer or (None if entry.deployment else saved) or entry.subject.model
            subject = make(entry, sources.get(tokenizer, "tokenizer"))
            subject = with_merged_exports(dataclasses.replace(subject, processor=processor), entry, sources)
            self._subjects[key] = with_gguf_exports(subject, entry, sources, spec)

    def of(self, variant: Variant) -> Subject:
        """Returns the subject of any variant of one of those entries."""
        return self._subjects[id(variant.loaded_entry)]


class _RealMaker:
    """Makes subjects of the files that the spec names. It hashes no weights of a model that can't be run here."""

    def __init__(self, plan: Plan, reference: Variant, sources: Sources, listener: Listener, *, lenient: bool) -> None:
        self._spec: Spec = plan.spec
        self._sources = sources
        self._unfit: dict[str, Source] = {}
        location = reference.loaded_entry.subject.model
        without_weights = sources.get(location, "config")
        if error := why_unfit(plan, reference, without_weights):
            if not lenient:
                raise error
            listener.note(str(error))
            self._unfit[location.text] = dataclasses.replace(without_weights, problem=ONLY_AS_MINIATURE, local=False)

    def subject(self, entry: LoadedEntry, tokenizer: Source) -> Subject:
        """Returns the subject of one of the spec's entries."""
        wanted = entry.subject
        adapters = {name: self._adapter(given) for name, given in wanted.adapters.items()}
        return Subject(self._model(wanted.model), tokenizer, adapters)

    def _model(self, location: Location) -> Source:
        return self._unfit.get(location.text) or self._sources.get(location, "model")

    def _adapter(self, given: Location | Synthetic) -> Source:
        if isinstance(given, Location):
            return self._sources.get(given, "adapter")
        # It follows the spec's own model, so an entry's quantised copy of that gets the same one.
        location = self._spec.subject.model
        return self._sources.synthetic(given, self._model(location), location.where)
