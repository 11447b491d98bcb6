"""Stand-ins with a release's real signatures. They show that a call fits, and nothing about what it does."""

import inspect
import types
from types import SimpleNamespace
from unittest.mock import MagicMock

from lora_parity_harness.engines.http_api import Rejected


class Breach(BaseException):
    """Not an Exception, so that the harness can't take it for an engine's refusal."""


class Tokenizer:
    eos_token_id, chat_template, is_fast = 2, "template", True

    def __len__(self):
        return 9

    def encode(self, *_, **__):
        return [5, 6]

    apply_chat_template = encode

    def decode(self, ids, **_):
        return str(ids)


def names_in(signature):
    return {*signature["first"], *signature["rest"]}


class Release:
    def __init__(self, package, version, signatures):
        self.package, self.version, self.signatures = package, version, signatures
        self.classes = signatures["classes"]
        self.tokenizer = Tokenizer()
        #: Each call and keyword that was checked.
        self.checked = set()

    def bind(self, what, signature, arguments, keywords, others=()):
        """`others` are the keywords that it passes on, if it takes any."""
        if len(arguments) > len(signature["first"]):
            raise Breach(f"{what} is given {len(arguments)} arguments by position")
        bound = dict(zip(signature["first"], arguments, strict=False))
        known = names_in(signature) | (set(others) if signature["more"] else set())
        for name in keywords:
            if name not in known or name in bound:
                raise Breach(f"{what} takes no keyword `{name}`")
        if missing := set(signature["required"]) - bound.keys() - keywords.keys():
            raise Breach(f"{what} also needs {', '.join(sorted(missing))}")
        self.checked |= {what, *(f"{what}({name})" for name in keywords)}
        return bound | keywords

    def keywords(self, name):
        return names_in(self.classes[name]["init"]) if name in self.classes else set()

    def constructor(self, name, make=dict, others=()):
        def call(*arguments, **keywords):
            if name not in self.classes:
                raise Breach(f"there is no {name}")
            return make(**self.bind(name, self.classes[name]["init"], arguments, keywords, others))

        kind = inspect.Parameter.KEYWORD_ONLY
        call.__signature__ = inspect.Signature([inspect.Parameter(key, kind) for key in sorted(self.keywords(name))])
        return call

    def instance(self, name, **values):
        """`values` are what its attributes hold, and what its methods do with their bound arguments."""
        release, described = self, self.classes[name]

        class Instance:
            def __getattr__(self, member):
                value = values.get(member, MagicMock())
                if member in described["methods"]:
                    signature = described["methods"][member]
                    return lambda *args, **keys: value(**release.bind(f"{name}.{member}", signature, args, keys))
                if member not in described["attributes"]:
                    raise AttributeError(f"{name} has no {member}")
                release.checked.add(f"{name}.{member}")
                return value

        return Instance()

    def modules(self):
        members = self._vllm() if self.package == "vllm" else self._sglang()
        members["transformers"] = {"AutoTokenizer": SimpleNamespace(from_pretrained=lambda *_, **__: self.tokenizer)}
        modules = {name: types.ModuleType(name) for name in members}
        for name, module in modules.items():
            vars(module).update(members[name], __spec__=SimpleNamespace(origin=None))
        return modules

    def _vllm(self):
        def output(ids):
            new = self.instance("CompletionOutput", token_ids=[1], logprobs=[{1: -1.0}])
            scores = [None, *({token: -1.0} for token in ids[1:])]
            return self.instance("RequestOutput", prompt_token_ids=ids, prompt_logprobs=scores, outputs=[new])

        def generate(prompts=None, prompt_token_ids=None, **_):
            given = [[5, 6]] if isinstance(prompts, str) else [prompt["prompt_token_ids"] for prompt in prompts or ()]
            return [output(ids) for ids in prompt_token_ids or given]

        def llm(enable_prefix_caching=False, **_):
            cache = SimpleNamespace(enable_prefix_caching=enable_prefix_caching)
            engine = self.instance("LLMEngine", cache_config=cache, vllm_config=SimpleNamespace(cache_config=cache))
            answers = {"generate": generate, "chat": lambda **_: generate("text")}
            return self.instance("LLM", llm_engine=engine, get_tokenizer=lambda: self.tokenizer, **answers)

        return {
            "vllm": {
                "LLM": self.constructor("LLM", llm, self.keywords("EngineArgs")),
                "SamplingParams": self.constructor("SamplingParams"),
                "sampling_params": SimpleNamespace(BeamSearchParams=self.constructor("BeamSearchParams")),
            },
            "vllm.lora.request": {"LoRARequest": self.constructor("LoRARequest", SimpleNamespace)},
        }

    def _sglang(self):
        sampling = self.constructor("SamplingParams")

        def generate(sampling_params, prompt=None, input_ids=None, **_):
            sampling(**sampling_params)
            entries = [(-1.0, 5, None)] * 2
            meta = {f"{side}_token_logprobs": entries for side in ("input", "output")}
            meta |= {f"{side}_top_logprobs": [entries] * 2 for side in ("input", "output")}
            output = {"meta_info": meta, "output_ids": [5]}
            return output if prompt else [output] * len(input_ids)

        def engine(**_):
            manager = MagicMock(tokenizer=self.tokenizer)
            tokenizers = {"tokenizer_manager": manager, "get_tokenizer": lambda: self.tokenizer}
            return self.instance("Engine", generate=generate, **tokenizers)

        return {
            "sglang": {"Engine": self.constructor("Engine", engine, self.keywords("ServerArgs"))},
            "sglang.srt.sampling.sampling_params": {"SamplingParams": sampling},
        }

    def process(self, command):
        """In place of starting the server."""
        program, *arguments = command[3:]
        if program not in self.signatures["programs"]:
            raise Breach(f"{program} is not a program")
        for flag in filter(lambda argument: argument.startswith("--"), arguments):
            if flag[2:].replace("-", "_") not in self.signatures["flags"]:
                raise Breach(f"the server takes no {flag}")
            self.checked.add(flag)
        return SimpleNamespace(poll=lambda: None)

    def request(self, route, body, others):
        """The client finds out what a server lacks by asking. So it may ask for what another release has."""
        here = route in self.signatures["routes"]
        if not any(route in release.signatures["routes"] for release in others):
            raise Breach(f"no release has the route {route}")
        for key in body or ():
            if not any(key in release.keywords(route) for release in others):
                raise Breach(f"in no release does {route} take `{key}`")
        if not here or (lacking := set(body or ()) - self.keywords(route)):
            raise Rejected(400, f"it lacks {', '.join(sorted(lacking))}") if here else Rejected(404, f"no {route}")
        self.checked |= {route, *(f"{route}({key})" for key in body or ())}
        length = 1 + len(body["prompt"]) if (body or {}).get("echo") else 1
        logprobs = {"tokens": ["token_id:1"] * length, "token_logprobs": [-1.0] * length}
        return {"choices": [{"text": "a", "logprobs": logprobs}], "tokens": [5, 6]}
