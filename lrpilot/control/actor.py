"""The controller's policy: all that a trained controller needs in order to act."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lrpilot.control.controls import ACTIONS
from lrpilot.control.rules import ALL_FEATURES, LEVEL_FEATURES, SHAPES
from lrpilot.control.stats import RunningStats

# The smallest Gaussian whose entropy is not negative, and a margin for float32.
MIN_STD = 1.001 / math.sqrt(2 * math.pi * math.e)
_CLIP = 6.0
_PIXEL_STRIDE = 7
_FUSED_FROM = 5  # steps; a shorter stretch is quicker one call at a time

State = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class ActorSpec:
    """Rebuilds an actor. `low` and `high` are None for discrete actions.

    An actor of `LRPilot-v0` names its `features` and `controls`, and finds them by name in the
    present tables. If it reads the shapes over the run's time, it adds a learned mix of them to
    each action.
    """

    model: str
    observations: int
    actions: int
    hidden_size: int
    low: list[float] | None = None
    high: list[float] | None = None
    curves_at: int | None = None
    image: list[int] | None = None  # channels, height and width, where it observes pixels
    parts: list[int] | None = None  # the sizes of a discrete action's independent choices
    features: list[str] | None = None
    controls: list[str] | None = None
    forgets: bool = False  # before each decision

    def __post_init__(self) -> None:
        if self.curves_at and not self.features:
            object.__setattr__(self, "features", list(ALL_FEATURES))
            object.__setattr__(self, "controls", list(ACTIONS))

    @property
    def has_shapes(self) -> bool:
        """As every controller with all controls has."""
        return SHAPES[0] in (self.features or ())

    @property
    def env_sizes(self) -> tuple[int, int]:
        """Of the observation and the action in today's form of its environment."""
        if self.has_shapes:
            return len(ALL_FEATURES), len(ACTIONS)
        return len(LEVEL_FEATURES) if self.features else self.observations, self.actions

    def stored(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return {key: value for key, value in fields.items() if value or key in ("low", "high")}


def _positions(names: Sequence[str] | None, table: Sequence[str] | None) -> Any:
    """An index. Raises ValueError for a name that the table lacks."""
    return slice(None) if names == table else [list(table or ()).index(n) for n in names or [""]]


def _linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, dtype=torch.float32)  # no QR in half precision
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp_encoder(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(_linear(inputs, width), nn.Tanh(), _linear(width, width), nn.Tanh())


def conv_encoder(inputs: int, width: int) -> nn.Sequential:
    """Convolutions along the observation vector."""
    return nn.Sequential(
        nn.Unflatten(1, (1, inputs)),
        nn.Conv1d(1, 16, 3, padding=1),
        nn.LeakyReLU(0.1),
        nn.Conv1d(16, 16, 3, padding=1),
        nn.LeakyReLU(0.1),
        nn.Flatten(),
        _linear(16 * inputs, width),
        nn.Tanh(),
    )


def image_encoder(shape: list[int], width: int) -> nn.Sequential:
    """Convolutions that halve the image until it is small."""
    channels, *sides = shape
    layers: list[nn.Module] = [nn.Unflatten(1, tuple(shape))]
    while len(layers) == 1 or max(sides) > 6:
        stride = 4 if min(sides) >= 64 else 2 if max(sides) > 6 else 1
        inputs, channels = channels, 16 if len(layers) == 1 else 32
        layers += [
            nn.Conv2d(inputs, channels, max(3, 2 * stride - 1), stride, max(1, stride - 1)),
            nn.ReLU(),
        ]
        sides = [math.ceil(side / stride) for side in sides]
    flat = channels * math.prod(sides)
    return nn.Sequential(
        *layers, nn.Flatten(), _linear(flat, width), nn.LayerNorm(width), nn.Tanh()
    )


class Actor(nn.Module):
    """Normalised observation -> encoder -> LSTM -> logits, or the mean of a Gaussian."""

    def __init__(self, spec: ActorSpec, writers: int = 1) -> None:
        super().__init__()
        self.spec, self.discrete, width = spec, spec.low is None, spec.hidden_size
        self._read = _positions(spec.features, spec.features and ALL_FEATURES)
        self._written = _positions(spec.controls, spec.controls and ACTIONS)
        scaled = len(set(LEVEL_FEATURES) & set(spec.features or ())) or spec.observations
        # All pixels share one mean and spread, as all share a convolution's weights.
        self.normaliser = RunningStats(1 if spec.image else scaled, writers)
        flat = {"MLP": mlp_encoder, "CONV": conv_encoder}[spec.model]
        self.encoder = (
            image_encoder(spec.image, width) if spec.image else flat(spec.observations, width)
        )
        self.lstm = nn.LSTMCell(width, width)
        # The head also sees the encoding, so that a reflex need not be learned through the gates.
        self.head = _linear(2 * width, spec.actions, gain=0.01)
        if spec.has_shapes:
            self._shapes = _positions(SHAPES, spec.features)
            self.curves = nn.Parameter(torch.zeros(len(SHAPES), spec.actions))
        if not self.discrete:
            self.noise = nn.Parameter(torch.full((spec.actions,), -1.0))
            low, high = np.array(spec.low), np.array(spec.high)
            self._bounds, self._bounded = (low, high), np.isfinite(low) & np.isfinite(high)
            low, high = np.where(self._bounded, low, -1), np.where(self._bounded, high, 1)
            self._middle, self._radius = (high + low) / 2, (high - low) / 2
        self.refresh()

    @property
    def shape_weights(self) -> nn.Parameter | None:
        return getattr(self, "curves", None)

    def inherit_statistics(self, older: "Actor") -> None:
        """Features that it lacks stay unscaled. Raises ValueError if it observes other things."""
        stored, size = older.normaliser.get_extra_state(), self.normaliser.rows.shape[2]
        if older.spec.features is None and (self.spec.features or stored.shape[1] != size):
            raise ValueError("other observations")
        statistics = stored.new_tensor([stored[0, 0], 0, 1])[:, None].repeat(1, size)
        statistics[:, : stored.shape[1]] = stored  # the level's features come first, in one order
        self.normaliser.set_extra_state(statistics)
        self.refresh()

    @torch.no_grad()
    def inherit(self, older: "Actor") -> None:
        """Act as an actor of fewer features and controls does: new ones are unread and neutral.

        A convolution along the features does see new neighbours, so it acts only nearly so.
        """
        self.inherit_statistics(older)
        features = _positions(older.spec.features, self.spec.features)
        controls = _positions(older.spec.controls, self.spec.controls)
        first = "encoder.0.weight" if self.spec.model == "MLP" else "encoder.6.weight"
        theirs, width = dict(older.named_parameters()), self.spec.hidden_size
        for name, weight in self.named_parameters():
            if name == "noise" or name not in theirs:
                continue
            old = theirs[name]
            weight.zero_()
            if name == first:
                columns = weight.view(width, -1, self.spec.observations)
                columns[..., features] = old.view(width, -1, older.spec.observations)
            elif weight is self.shape_weights:
                weight[:, controls] = old
            else:
                weight[controls if name.startswith("head") else ...] = old

    def refresh(self) -> None:
        """Take up the normaliser's current statistics."""
        mean, std = self.normaliser.moments()
        rest = (0, 0 if self.spec.image else self.spec.observations - len(mean))
        self._mean, self._std = np.pad(mean, rest), np.pad(std, rest, constant_values=1)

    def own_features(self, observations: np.ndarray) -> np.ndarray:
        """Without the features that were added to the environment after this actor was made."""
        if self.spec.image:
            return observations.reshape(*observations.shape[:-3], -1)
        return observations[..., self._read]

    def for_statistics(self, observations: np.ndarray) -> np.ndarray:
        """What `normaliser` is updated with."""
        values = self.own_features(observations)
        return values.reshape(-1, 1)[::_PIXEL_STRIDE] if self.spec.image else values

    def normalise(self, observations: np.ndarray) -> Tensor:
        scaled = ((self.own_features(observations) - self._mean) / self._std).clip(-_CLIP, _CLIP)
        return torch.from_numpy(scaled.astype(np.float32))

    def initial_state(self, batch: int) -> State:
        zeros = self.lstm.weight_hh.new_zeros(batch, self.spec.hidden_size)
        return zeros, zeros

    def step(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        """One decision for [N, observations] normalised inputs."""
        encoded = self.encoder(inputs)
        state = self.lstm(encoded, None if self.spec.forgets else state)
        return self._outputs(inputs, encoded, state[0]), state

    def shapes(self, inputs: Tensor) -> Tensor:
        """[..., SHAPES]: the features that `shape_weights` mixes."""
        return inputs[..., self._shapes]

    def _outputs(self, inputs: Tensor, encoded: Tensor, memory: Tensor) -> Tensor:
        outputs = self.head(torch.cat([encoded, memory], dim=-1))
        return outputs + self.shapes(inputs) @ self.curves if self.spec.has_shapes else outputs

    def unroll(self, inputs: Tensor, state: State, fresh: Tensor) -> tuple[Tensor, Tensor]:
        """`step` over [T, N, observations], forgetting wherever `fresh` [T, N] starts an episode.

        Returns the head's outputs and the LSTM's.
        """
        encoded = self.encoder(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2])
        fresh = fresh | self.spec.forgets
        keep, memories, cell = (~fresh)[..., None], [], self.lstm
        weights = [cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh]
        starts = sorted({0, *fresh.any(dim=1).nonzero()[:, 0].tolist()})
        for start, part in zip(starts, encoded.tensor_split(starts[1:]), strict=True):
            state = (state[0] * keep[start], state[1] * keep[start])
            if len(part) < _FUSED_FROM:
                for row in part:
                    state = cell(row, state)
                    memories.append(state[0][None])
            else:  # the kernel behind nn.LSTM, on the cell's weights
                layered = [state[0][None], state[1][None]]
                out, h, c = torch.lstm(part, layered, weights, True, 1, 0.0, True, False, False)
                state = (h[0], c[0])
                memories.append(out)
        memory = torch.cat(memories)
        return self._outputs(inputs, encoded, memory), memory

    @property
    def std(self) -> Tensor:
        return MIN_STD + nn.functional.softplus(self.noise)

    @torch.no_grad()
    def set_std(self, std: float) -> None:
        self.noise.fill_(math.log(math.expm1(std - MIN_STD)))

    def choose(
        self, outputs: Tensor, rng: np.random.Generator | None = None, mirrored: bool = False
    ) -> np.ndarray:
        """Sample from the policy, or without `rng` take its mode.

        `mirrored` gives odd rows the opposite noise of their neighbours. Between two such episodes
        of one seed, the harm that any noise does cancels, and its direction is left to learn from.
        """
        values = outputs.numpy()
        if self.discrete:
            values = values if rng is None else values + rng.gumbel(size=values.shape)
            if not self.spec.parts:
                return values.argmax(1)
            parts = np.split(values, np.cumsum(self.spec.parts)[:-1], axis=1)
            return np.stack([part.argmax(1) for part in parts], axis=1)
        if rng is None:
            return values
        noise = rng.standard_normal(values.shape, np.float32)
        if mirrored:
            noise[1::2] = -noise[:-1:2]
        return values + self.std.detach().numpy() * noise

    def to_action(self, choice: np.ndarray) -> np.ndarray:
        """Squash a continuous choice into the action's bounds. Controls that it lacks get 0."""
        if self.discrete:
            return choice
        squashed = np.where(self._bounded, self._middle + self._radius * np.tanh(choice), choice)
        action = np.zeros((*choice.shape[:-1], self.spec.env_sizes[1]), np.float32)
        action[..., self._written] = squashed.clip(*self._bounds)
        return action

    def log_prob_and_entropy(self, outputs: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
        """Log probability and entropy. The squashing has no weights, so it counts as the env's."""
        if self.discrete:
            sizes = self.spec.parts or [self.spec.actions]
            log_p = torch.cat([part.log_softmax(-1) for part in outputs.split(sizes, -1)], -1)
            index = choices.reshape(*log_p.shape[:-1], -1) + torch.tensor([0, *sizes[:-1]]).cumsum(
                0
            )
            return log_p.gather(-1, index).sum(-1), -(log_p.exp() * log_p).sum(-1)
        normal = torch.distributions.Normal(outputs, self.std, validate_args=False)
        return normal.log_prob(choices).sum(-1), normal.entropy().sum(-1)

    @torch.no_grad()
    def act(self, observations: np.ndarray, state: State) -> tuple[np.ndarray, State]:
        """Noise-free actions for [N, observations] raw observations."""
        with torch.autocast("cpu", enabled=False):
            outputs, state = self.step(self.normalise(observations), state)
        return self.to_action(self.choose(outputs)), state
