"""Reads the containers of a Kubernetes manifest, whatever the kind of the objects that hold them."""

import re
from collections.abc import Iterator

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from lora_parity.spec.commands import gaps
from lora_parity.spec.commands.containers import ContainerStart
from lora_parity.spec.commands.invocation import CommandFile, TextBudget
from lora_parity.spec.commands.yaml_files import YamlMapping, validated


class _ManifestPart(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class _ObjectName(_ManifestPart):
    name: str = ""
    key: str = ""


class _ConfigMap(_ManifestPart):
    metadata: _ObjectName
    data: dict[str, str] = {}


class _ValueSource(_ManifestPart):
    config_map_key_ref: _ObjectName | None = None


class _EnvEntry(_ManifestPart):
    name: str
    value: str | None = None
    value_from: _ValueSource | None = None


class _EnvSource(_ManifestPart):
    prefix: str = ""
    config_map_ref: _ObjectName | None = None


class _VolumeMount(_ManifestPart):
    name: str
    mount_path: str
    sub_path: str = ""
    sub_path_expr: str = ""


class _PodContainer(_ManifestPart):
    image: str = ""
    command: list[str] = []
    args: list[str] = []
    working_dir: str = "."
    env: list[_EnvEntry] = []
    env_from: list[_EnvSource] = []
    volume_mounts: list[_VolumeMount] = []


class _VolumePath(_ManifestPart):
    path: str
    key: str = ""


class _ConfigMapVolume(_ManifestPart):
    name: str = ""
    items: list[_VolumePath] = []


class _PodVolume(_ManifestPart):
    name: str
    host_path: _VolumePath | None = None
    config_map: _ConfigMapVolume | None = None


class _PodVolumes(_ManifestPart):
    volumes: list[_PodVolume] = []


def manifest_containers(documents: list[object], file_name: str, budget: TextBudget) -> Iterator[ContainerStart]:
    """Yields each container of the manifest, but for those that only prepare a pod."""
    mappings = list(_mappings(documents))
    config_maps = {}
    for mapping in mappings:
        if mapping.get("kind") == "ConfigMap" and "metadata" in mapping:
            config_map = validated(_ConfigMap, mapping)
            config_maps[config_map.metadata.name] = config_map.data
    reader = _PodReader(config_maps, file_name, budget)
    for pod in mappings:
        containers = pod.get("containers")
        if not isinstance(containers, list):
            continue
        volumes = validated(_PodVolumes, pod).volumes
        for container in containers:
            if isinstance(container, YamlMapping):
                yield reader.container(validated(_PodContainer, container), volumes, container.where)


def _mappings(value: object) -> Iterator[YamlMapping]:
    """Yields every mapping in a value, at any depth."""
    if isinstance(value, YamlMapping):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _mappings(item)


class _PodReader:
    """Fills in containers from the ConfigMaps of the same manifest."""

    def __init__(self, config_maps: dict[str, dict[str, str]], file_name: str, budget: TextBudget) -> None:
        self._config_maps = config_maps
        self._file_name = file_name
        self._budget = budget

    def container(self, container: _PodContainer, volumes: list[_PodVolume], where: str) -> ContainerStart:
        """Returns what a container is started with."""
        start = ContainerStart(where, container.image, workdir=container.working_dir)
        for source in container.env_from:
            if source.config_map_ref is None or source.config_map_ref.name not in self._config_maps:
                start.has_hidden_variables = True
                continue
            for name, value in self._config_maps[source.config_map_ref.name].items():
                start.variables[source.prefix + name] = self._budget.spend(value)
        for entry in container.env:
            start.variables[entry.name] = self._value(entry, start)

        if container.command:
            start.entrypoint = [self._filled(word, start) for word in container.command]
        start.arguments = [self._filled(word, start) for word in container.args]

        volumes_by_name = {volume.name: volume for volume in volumes}
        for mount in container.volume_mounts:
            volume = volumes_by_name.get(mount.name)
            sub_path = mount.sub_path or self._filled(mount.sub_path_expr, start)
            if volume and volume.host_path:
                start.mount(f"{volume.host_path.path}/{sub_path}", mount.mount_path, "/")
            elif volume and volume.config_map:
                start.files.update(self._files(volume.config_map, mount.mount_path, sub_path))
        return start

    def _value(self, entry: _EnvEntry, start: ContainerStart) -> str:
        if entry.value_from is None:
            return self._filled(entry.value or "", start)
        reference = entry.value_from.config_map_key_ref
        if reference is None:
            return gaps.unset(entry.name)
        return self._config_maps.get(reference.name, {}).get(reference.key, gaps.unset(entry.name))

    def _filled(self, text: str, start: ContainerStart) -> str:
        """Returns the text with `$(NAME)` filled in, and `$$` as one dollar sign. Other names stay, as for a shell."""

        def value(match: re.Match[str]) -> str:
            name = match[1]
            if name is None:
                return "$"
            if name in start.variables:
                return self._budget.spend(start.variables[name])
            may_come_from_elsewhere = start.has_hidden_variables and name.isupper()
            return gaps.unset(name) if may_come_from_elsewhere else match[0]

        return re.sub(r"\$\$|\$\(([\w.-]+)\)", value, text)

    def _files(self, volume: _ConfigMapVolume, mount_path: str, sub_path: str) -> dict[str, CommandFile]:
        """Returns the files that a mounted ConfigMap puts into the container, by their paths."""
        data = self._config_maps.get(volume.name, {})
        items = volume.items or [_VolumePath(path=key, key=key) for key in data]
        files = {}
        for item in items:
            if item.key in data and sub_path in ("", item.path):
                path = mount_path if sub_path else f"{mount_path}/{item.path}"
                name = f"{self._file_name}: {item.key} in the ConfigMap {volume.name}"
                files[gaps.joined_path("/", path)] = CommandFile(name, data[item.key])
        return files
