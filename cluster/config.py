"""The settings of one served model: its engines', and the router's on top."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from cownose.sampling import Penalty, Probability, RepetitionPenalty, Temperature, TopK
from engine_core.config import EngineConfig, Positive

RoutingPolicy = Literal["cache_aware", "round_robin"]


class GenerationDefaults(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Sampling settings for requests that give none, under their names in `generation_config.json`."""

    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    max_new_tokens: Positive | None = None


class ServerConfig(EngineConfig, frozen=True, kw_only=True):
    served_model_name: Annotated[
        str | None, Meta(description="The name that requests give as `model`. Unset: the model as it was given.")
    ] = None
    chat_template: Annotated[
        str | None, Meta(description="A file that holds a Jinja chat template, to use in place of the model's.")
    ] = None
    priority_order: Annotated[
        Literal["lower_first", "higher_first"], Meta(description="Which end of `priority` is served first.")
    ] = "lower_first"
    routing_policy: Annotated[
        RoutingPolicy, Meta(description="How a request's engine is chosen: by cached prefix and load, or in turn.")
    ] = "cache_aware"
    kv_transfer: Annotated[
        bool, Meta(description="Let an engine pull a prefix's blocks from another when that beats computing them.")
    ] = True
    override_generation_config: Annotated[
        GenerationDefaults,
        Meta(description='Sampling defaults that beat the model\'s own, as JSON, such as {"temperature": 0.2}.'),
    ] = GenerationDefaults()
    loras: Annotated[
        dict[str, str], Meta(description="LoRA adapters that requests can give as `model`, each as NAME=PATH.")
    ] = field(default_factory=dict)
    allowed_media_domains: Annotated[
        str | None,
        Meta(description="The hosts that images may be fetched from, with commas between. Unset: only `data:` URLs."),
    ] = None

    @property
    def name(self) -> str:
        """The model's name in requests and responses."""
        return self.served_model_name or self.model
