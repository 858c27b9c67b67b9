"""How a model is meant to be pooled, in one form whatever its files and backend."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dunnock.errors import InvalidRequest
from dunnock.models.classifier import Classifier
from dunnock.models.network import Network
from dunnock.pooling.heads import Layer

GENERATE = "generate"
TASKS = ("embed", "token_embed", "classify", "score", "token_classify")


@dataclass(frozen=True, eq=False, kw_only=True)
class Recipe:
    """A model's own pooling settings, which the user's `PoolerConfig` can override.

    A backend gives the first group of fields, and `read_recipe` adds what the files say.
    """

    width: int  # of a hidden state
    causal: bool  # a token sees only those before it, so a text can be computed in chunks
    generates: bool  # it gives logits too
    depth: int | None = None  # its layers, if the backend can give the hidden states of each
    token_types: int = 1
    classifier: Classifier | None = None
    layers: tuple[Layer, ...] = ()  # turn a pooled hidden state into an embedding

    token_layers: tuple[Layer, ...] = ()  # turn a hidden state into a token's vector
    methods: tuple[str, ...] = ()  # pooling methods, whose vectors are concatenated
    include_prompt: bool = True  # whether the prompt's tokens are pooled too
    normalizes: bool = True
    dimensions: int | None = None
    matryoshka: tuple[int, ...] | None = None  # sizes it was trained for; empty for any
    activation: Layer | None = None  # for the classifier
    verdict: tuple[int, ...] = ()  # the ids of "yes" and perhaps "no", whose logits give a score
    step_tag_id: int | None = None
    max_length: int | None = None  # in tokens, where the files give a limit of their own
    cuts_start: bool = False  # truncation keeps a text's end
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    text_template: str | None = None  # Jinja over `messages`, to frame a text
    pair_template: str | None = None  # the same for a query and a document
    template_options: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def of(cls, network: Network) -> "Recipe":
        return cls(
            width=network.width,
            causal=network.is_causal,
            generates=network.is_causal and network.head is not None,
            depth=network.depth,
            token_types=network.token_types,
            classifier=network.classifier,
            layers=network.projection,
        )

    @property
    def tasks(self) -> tuple[str, ...]:
        """The tasks that the model supports, with its main one first."""
        generate = (GENERATE,) if self.generates else ()
        if self.verdict:
            return ("score", "token_classify", *generate)
        if (head := self.classifier) is not None:
            if head.per_token:
                return ("token_classify", *generate)
            own = ("score", "classify") if self.scores_pairs else ("classify",)
            return (*own, *(("token_classify",) if self.causal else ()), *generate)
        if self.token_layers:
            return ("token_embed", "score", *generate)
        tasks = ("embed", "token_embed", "score", *(("token_classify",) if generate else ()))
        return (*tasks, *generate) if self.methods else (*generate, *tasks)

    @property
    def scores_pairs(self) -> bool:
        """Whether it reads a query and a document together: a cross-encoder."""
        head = self.classifier
        if head is None or head.per_token:
            return bool(self.verdict)
        return len(head.labels) == 1 or head.labels == ("yes", "no")

    def require(self, task: str, model_name: str) -> None:
        if task not in self.tasks:
            why = f"{model_name} lacks the task {task}; its tasks are {', '.join(self.tasks)}"
            raise InvalidRequest(why, param="model")
