"""`harness prompt`: render the messages for one sample, for each task, prompt variant and context level."""

from itertools import product

from harness.commands.prompt.options import ShowPromptOptions
from harness.core.errors import InputError, quote_values
from harness.data.dataset import open_dataset
from harness.data.split import Split, format_context_name
from harness.options.sweep import build_data_spec, build_prompt_specs, build_sample_spec, parse_context_levels
from harness.prompting.prompt_builder import PromptBuilderFactory, PromptCacheBudget
from harness.rendering.results import Results


def execute_prompt(options: ShowPromptOptions) -> Results:
    dataset = open_dataset(build_data_spec(options))
    benchmark = dataset.benchmark
    sample_spec = build_sample_spec(options)
    split = dataset.load_split(sample_spec.split or "test").subsample(sample_spec.limit)
    sample_index = _find_sample_index(split, options.id)
    sample_id = split.ids[sample_index]
    builder_factory = PromptBuilderFactory(dataset, split.name, sample_spec.limit, PromptCacheBudget())
    # Two levels can name the same fields, as `title+description` and `description+title` do.
    contexts = dict.fromkeys(map(benchmark.resolve_context_fields, parse_context_levels(options)))
    tasks = benchmark.resolve_task_names(sample_spec.tasks)

    records, lines = [], []
    for task, prompt_spec, context_fields in product(tasks, build_prompt_specs(options), contexts):
        split.require_context(context_fields)
        builder = builder_factory.create_builder(prompt_spec, split, task, context_fields, options.seed)
        messages = builder.build_messages(sample_index)
        settings = {
            "prompt": str(prompt_spec.template),
            "shots": prompt_spec.shots,
            "context": format_context_name(context_fields),
        }
        records.append({"task": task, "id": sample_id, **settings, "messages": messages})
        settings_text = ", ".join(f"{name} {value}" for name, value in settings.items())
        lines.append(f"===== {task}, sample {sample_id}, {settings_text} =====")
        lines += [f"--- {message['role']} ---\n{message['content']}" for message in messages]
    return Results(records, text="\n".join(lines))


def _find_sample_index(split: Split, sample_id: str | None) -> int:
    """Return the index of `sample_id` in `split`, or 0 if it is None."""
    if sample_id is None:
        return 0
    if str(sample_id) not in split.ids:
        raise InputError(
            f"{split} has no sample {sample_id!r}. Its ids include {quote_values(split.ids, 3)}."
        )
    return split.ids.index(str(sample_id))
