"""The stability of system keys."""

from dataclasses import dataclass, replace

from hypothesis import given
from hypothesis import strategies as st

from harness.core.config import TrainingConfig
from harness.core.system import (
    ModelId,
    PromptIdentity,
    System,
    TaskWording,
    TrainingIdentity,
    deserialize_system,
    serialize_without_defaults,
)

PROMPTED_SYSTEM = System(
    ModelId("gpt-4o", {"provider": "openai", "temperature": 0.0}),
    "few-shot",
    prompt=PromptIdentity(
        "chat-927c4b2c", "texts", {"tone": TaskWording("Is it rude?")}, shots=5, examples="abc"
    ),
)
TRAINED_SYSTEM = System(
    ModelId("tfidf"), "baseline", training=TrainingIdentity("tfidf", "toy-255eab92", TrainingConfig(epochs=2))
)


@dataclass(frozen=True)
class ExtendedPromptIdentity(PromptIdentity):
    language: str = "en"


@dataclass(frozen=True)
class ExtendedSystem(System):
    escalated_to: ModelId | None = None


EXTENDED_SYSTEM = ExtendedSystem(
    PROMPTED_SYSTEM.model,
    PROMPTED_SYSTEM.method,
    prompt=ExtendedPromptIdentity(**vars(PROMPTED_SYSTEM.prompt)),
)

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3),
    max_leaves=6,
)


@st.composite
def generate_systems(draw):
    parameters = draw(st.dictionaries(st.text(), json_values, max_size=4))
    wording = TaskWording(draw(st.text()), aliases={"a": ("b",)})
    prompt = replace(PROMPTED_SYSTEM.prompt, wording={"t": wording}, shots=draw(st.integers(0, 9)))
    return System(ModelId("m", parameters), "few-shot", ("title",), prompt=prompt)


def test_new_field_with_default_value_keeps_key():
    assert EXTENDED_SYSTEM.key == PROMPTED_SYSTEM.key


def test_new_field_with_other_value_changes_key():
    assert replace(EXTENDED_SYSTEM, escalated_to=ModelId("other")).key != PROMPTED_SYSTEM.key
    prompt = replace(EXTENDED_SYSTEM.prompt, language="ti")
    assert replace(EXTENDED_SYSTEM, prompt=prompt).key != PROMPTED_SYSTEM.key


def test_keys_match_stored_values():
    assert (PROMPTED_SYSTEM.key[:16], TRAINED_SYSTEM.key[:16]) == ("022e1a3449f73fa6", "31d4cbcd71a9e037")


@given(generate_systems())
def test_serialization_round_trip_keeps_key(system):
    assert deserialize_system(serialize_without_defaults(system)).key == system.key


@given(generate_systems())
def test_parameter_order_does_not_affect_key(system):
    reversed_parameters = dict(reversed(system.model.parameters.items()))
    assert replace(system, model=ModelId("m", reversed_parameters)).key == system.key
