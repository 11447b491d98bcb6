"""Gathers the files' facts on each side: what the trainer had, and what a server's command gives it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity.core.cache import Cache
from lora_parity.models.adapter_files import AdapterFiles
from lora_parity.models.fetch import Sources
from lora_parity.models.processors import image_settings, with_settings
from lora_parity.models.saved_tokenizers import saved_tokenizer
from lora_parity.models.stop_tokens import GENERATION_CONFIG, stop_ids_in, token_ids, trainers_stop_ids
from lora_parity.models.tokenizer_facts import TokenizerFacts
from lora_parity.spec.load import Synthetic
from lora_parity.spec.locations import CHAT_TEMPLATE, Location
from lora_parity.spec.serving.deployment import Deployment
from lora_parity_harness.model_files import json_in, stored_config


@dataclass(frozen=True)
class TrainerView:
    """The model with its adapter, as the trainer left them."""

    #: The adapter's name in the spec.
    name: str
    model: Location
    #: It is None for a synthetic adapter.
    adapter: Location | None
    #: The adapter's config and tensors. There are none where they were not read.
    files: AdapterFiles | None
    tokenizer: TokenizerFacts
    #: Where a server can be given that tokenizer from. It is None if only parts of one were saved.
    tokenizer_location: Location | None
    #: The names of those files beside the adapter that a server's flag can name.
    saved_files: frozenset[str]
    generation: Mapping[str, Any]
    stop_ids: frozenset[int]
    #: The distinct options that it gave the chat template, one mapping for each set of them among the cases.
    template_options: Sequence[Mapping[str, Any]]
    #: Whether it is judged on cases with images, and the settings of its image processor.
    with_images: bool
    image_settings: Mapping[str, Any]


@dataclass(frozen=True)
class ServerView:
    """What a server has, if it is given only its command."""

    deployment: Deployment
    #: The engine's release. None stands for the newest.
    version: str | None
    tokenizer: TokenizerFacts
    generation: Mapping[str, Any]
    stop_ids: frozenset[int]
    vocabulary_size: int | None
    model_type: str | None
    #: Whether its model is the trainer's. It is None if they have different names, and that is all that is known.
    has_trainers_model: bool | None
    image_settings: Mapping[str, Any]


class Views:
    """Makes both views. It reads each tokenizer once, and fetches no weights."""

    def __init__(self, sources: Sources, cache: Cache) -> None:
        self._sources = sources
        self._cache = cache
        self._facts_in = functools.cache(TokenizerFacts.read)

    def tokenizer(self, location: Location) -> TokenizerFacts:
        return self._facts_in(self._sources.get(location, "tokenizer").folder())

    def trainer(
        self,
        name: str,
        model: Location,
        adapter: Location | Synthetic,
        files: AdapterFiles | None,
        *,
        named_tokenizer: Location | None = None,
        template_options: Sequence[Mapping[str, Any]] = (),
        with_images: bool = False,
    ) -> TrainerView:
        """Returns the trainer's view. A `named_tokenizer` is the user's word for which one it had."""
        location = adapter if isinstance(adapter, Location) else None
        saved = None
        if location and not named_tokenizer:
            saved = saved_tokenizer(location, model, self._sources, self._cache)
        tokenizer_location = named_tokenizer or (saved.location if saved else model)
        tokenizer = self.tokenizer(tokenizer_location)

        model_folder = self._sources.get(model, "config").folder()
        companions = self._sources.get(location, "companions").folder() if location else None
        saved_generation = json_in(str(companions), GENERATION_CONFIG) if companions else {}
        saved_files = []
        if location and location.folder:
            saved_files = [file for file in (CHAT_TEMPLATE, GENERATION_CONFIG) if (location.folder / file).is_file()]
        return TrainerView(
            name=name,
            model=model,
            adapter=location,
            files=files,
            tokenizer=tokenizer,
            tokenizer_location=None if saved and not saved.is_whole else tokenizer_location,
            saved_files=frozenset(saved_files),
            generation=saved_generation or json_in(str(model_folder), GENERATION_CONFIG),
            stop_ids=trainers_stop_ids(saved_generation, model_folder, tokenizer),
            template_options=template_options,
            with_images=with_images,
            image_settings=(image_settings(companions) if companions else {}) or image_settings(model_folder),
        )

    def server(self, deployment: Deployment, version: str | None, trained_on: Location) -> ServerView:
        """Returns the view of the server that a command starts."""
        command = deployment.command
        server = command.server
        model = self._sources.get(deployment.model, "config")
        tokenizer = self.tokenizer(deployment.tokenizer or deployment.model)

        named_file = deployment.files.get(server.generation_config_flag)
        config_folder = named_file.parent if named_file else model.folder()
        generation = json_in(str(config_folder), GENERATION_CONFIG)
        flag, value = server.own_sampling_defaults
        if command.value(flag) == value:
            generation = {}
        stop_ids = stop_ids_in(config_folder) | token_ids(command.mapping(server.stop_ids_flag).get("eos_token_id"))
        return ServerView(
            deployment=deployment,
            version=version,
            tokenizer=tokenizer,
            generation={**generation, **command.mapping(server.sampling_flag)},
            stop_ids=stop_ids | token_ids(tokenizer.eos_id),
            vocabulary_size=model.config().get("vocab_size"),
            model_type=stored_config(str(model.folder())).get("model_type"),
            has_trainers_model=self._is_same_model(deployment.model, trained_on),
            image_settings=self._served_image_settings(deployment),
        )

    def _served_image_settings(self, deployment: Deployment) -> dict[str, Any]:
        """Returns the settings of the image processor that a command's server loads, as its flag changes them."""
        command = deployment.command
        in_files = {}
        if deployment.tokenizer and command.server.processor_follows_tokenizer:
            in_files = image_settings(self._sources.get(deployment.tokenizer, "tokenizer").folder())
        in_files = in_files or image_settings(self._sources.get(deployment.model, "config").folder())
        flag, section = command.server.processor_flag
        given = command.mapping(flag)
        changes = given.get(section) if section else given
        return with_settings(in_files, changes if isinstance(changes, dict) else {})

    def _is_same_model(self, one: Location, other: Location) -> bool | None:
        """Returns whether two models are the same, or None if only a measurement can tell."""
        if one == other:
            return True
        first, second = (self._sources.get(location, "config") for location in (one, other))
        if first.revision and first.revision == second.revision:
            return True
        # Two folders with the same small files may still have other weights.
        return False if first.revision and second.revision else None
