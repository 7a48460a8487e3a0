import shutil
from pathlib import Path

import genai_prices
import pandas
import pytest

import harness
from tests.clips import detect_color, make_solid_image, write_clip
from tests.helpers import make_comment_rows, read_csv, read_jsonl, respond_with_gold_label, write_csv
from tests.loopback import MockResponse, make_error_response

INPUT_PATH = "data/rows.csv"
OUTPUT_PATH = "data/rows-captioned.csv"
CAPTION_COMMAND = f"caption --data {INPUT_PATH} --media-column video"


def respond_from_content(call):
    """Return a description of the frames' colours, a refinement of the draft, or the gold label."""
    if call.images:
        return f"It turns {' and '.join(map(detect_color, call.images))}."
    if "Draft" in call.texts[-1]:
        return "Refined: " + " / ".join(line.partition(": ")[2] for line in call.texts[-1].splitlines())
    return respond_with_gold_label(call)


def write_media_table(*media_paths, titles=("A",)):
    rows = make_comment_rows(len(media_paths))
    for index, (row, media_path) in enumerate(zip(rows, media_paths, strict=True)):
        del row["description"]
        row |= {"video": media_path, "title": titles[index % len(titles)]}
    write_csv(INPUT_PATH, rows)


def write_distinct_images(count):
    """Write `count` different images, and a table with one row for each."""
    for index in range(count):
        make_solid_image((255, index, 0), (512, 512)).save(f"data/{index}.png")
    write_media_table(*(f"{index}.png" for index in range(count)))


def read_column(name, path=OUTPUT_PATH):
    return [row[name] for row in read_csv(path)]


@pytest.fixture(autouse=True)
def media_files(isolated_environment, server):
    """A table of three rows, with one video that occurs twice and one image."""
    server.respond = respond_from_content
    write_clip("data/clips/a.mp4", "red", "blue")
    make_solid_image("green").save("data/b.jpg")
    write_media_table("clips/a.mp4", "b.jpg", "clips/a.mp4")


@pytest.mark.parametrize("batch_flag", ["", "--batch"])
@pytest.mark.parametrize("model", ["gpt-6-luna", "claude-haiku-5-5"])
def test_file_is_drafted_once_and_refined_per_title(cli, server, model, batch_flag):
    write_media_table("clips/a.mp4", "b.jpg", "clips/a.mp4", titles=["ዜና", "{{ 7 * 7 }}", "Sport"])
    cli(f"{CAPTION_COMMAND} --model {model} --refine {model} --frames 2 {batch_flag}")
    assert read_column("description_draft") == [
        "It turns red and blue.",
        "It turns green.",
        "It turns red and blue.",
    ]
    assert read_column("description") == [
        "Refined: ዜና / It turns red and blue.",
        "Refined: {{ 7 * 7 }} / It turns green.",
        "Refined: Sport / It turns red and blue.",
    ]
    assert read_column("text") == read_column("text", INPUT_PATH)
    if batch_flag:
        assert server.batches.sizes == [2, 3]
    else:
        assert len(server.calls) == 5


@pytest.mark.parametrize("batch_flag", ["", "--batch"])
@pytest.mark.parametrize("model", ["gpt-6-luna", "claude-haiku-5-5"])
def test_response_cache_contains_no_frames(cli, model, batch_flag):
    cli(f"{CAPTION_COMMAND} --model {model} --refine {model} --frames 2 {batch_flag}")
    assert b"/9j/" not in Path("runs/cache.sqlite").read_bytes()  # the JPEG signature in base64


def test_copied_and_renamed_files_send_no_requests(cli, server):
    command = f"{CAPTION_COMMAND} --model gpt-4o --frames 2"
    cli(command)
    shutil.copy("data/b.jpg", "data/copy.jpg")
    Path("data/clips/a.mp4").rename("data/clips/ቪድዮ.mp4")
    write_media_table("clips\\ቪድዮ.mp4", "b.jpg", " copy.jpg ", Path("data/b.jpg").absolute())
    cli(command)
    assert len(server.calls) == 2
    assert read_column("description") == ["It turns red and blue.", *["It turns green."] * 3]


def test_only_modified_file_is_resent_after_snapshot_change(cli, server):
    shutil.copy("data/b.jpg", "data/copy.jpg")
    write_media_table("clips/a.mp4", "b.jpg", "copy.jpg")
    command = f"{CAPTION_COMMAND} --model gpt-4o --frames 2"
    cli(command)
    make_solid_image("yellow").save("data/copy.jpg")
    server.respond = lambda call: MockResponse(respond_from_content(call), model="a-later-snapshot")
    cli(command)
    assert len(server.calls) == 3
    assert read_column("description")[1:] == ["It turns green.", "It turns yellow."]


def test_frame_count_change_resends_only_videos(cli, server):
    cli(f"{CAPTION_COMMAND} --model gpt-4o --frames 2")
    cli(f"{CAPTION_COMMAND} --model gpt-4o --frames 1")
    assert len(server.calls) == 3


def test_unreadable_file_affects_only_its_rows(cli, server):
    Path("data/truncated.mp4").write_bytes(Path("data/clips/a.mp4").read_bytes()[:300])
    write_media_table("b.jpg", "truncated.mp4", "absent.mp4", "", f"{server.url}/a.mp4", "truncated.mp4")
    result = cli(f"{CAPTION_COMMAND} --model gpt-4o --format json")
    assert read_column("description_cause") == [
        "",
        "unreadable",
        "missing",
        "no_file",
        "missing",
        "unreadable",
    ]
    assert read_column("description") == ["It turns green.", *[""] * 5]
    assert len(server.calls) == 1
    assert result.err.count("'truncated.mp4' has no description (unreadable): it is corrupt") == 1
    assert "'absent.mp4'" in result.err
    assert result.json[0]["causes"] == {"unreadable": 2, "missing": 2, "no_file": 1}


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (MockResponse(None, refusal="No."), "refusal"),
        (MockResponse("I'm sorry, I can't help with that."), "refusal"),
        (MockResponse("It turns", "length"), "truncated"),
        (MockResponse(""), "empty"),
        (make_error_response(400, "Blocked by the content filter"), "filtered"),
        (make_error_response(400, "You uploaded an unsupported image."), "rejected"),
    ],
)
def test_invalid_draft_is_neither_written_nor_refined(cli, server, response, cause):
    server.respond = lambda call: response if len(call.images) == 1 else respond_from_content(call)
    result = cli(f"{CAPTION_COMMAND} --model gpt-4o --refine gpt-4o")
    assert read_column("description_cause") == ["", cause, ""]
    assert f"'b.jpg' has no description ({cause})" in result.err
    assert read_column("description")[1] == read_column("description_draft")[1] == ""
    assert sum(not call.images for call in server.calls) == 1


def test_higher_max_tokens_resends_only_truncated_responses(server):
    server.respond = lambda call: (
        MockResponse("It", "length")
        if len(call.images) > 1 and call.body["max_completion_tokens"] < 99
        else "Fine."
    )
    for max_tokens, expected_request_count in [(20, 2), (20, 2), (200, 3), (None, 3)]:
        harness.caption("gpt-4o", data=INPUT_PATH, media_column="video", max_tokens=max_tokens)
        assert len(server.calls) == expected_request_count
    assert read_column("description") == ["Fine."] * 3


@pytest.mark.parametrize(
    "error_response",
    [
        make_error_response(400, "Invalid content type. image_url is only supported by certain models."),
        make_error_response(400, "org/model is not a multimodal model"),
        make_error_response(404, "No endpoints found that support image input"),
        make_error_response(500, "image input is not supported - hint: you may need to provide the mmproj"),
        make_error_response(422, "messages[0].content must be a string"),
    ],
)
def test_text_only_model_aborts_early(cli, server, error_response):
    write_distinct_images(60)
    server.respond = lambda call: error_response if call.images else "Hello."
    message = cli.error(
        f"{CAPTION_COMMAND} --model mine --base-url {server.url}/v1 --frame-size 64", status=1
    )
    assert "does not accept images" in message or "accepts images" in message
    assert "--model" in message
    assert len(server.calls) < 60
    assert not Path(OUTPUT_PATH).exists()


def test_dropped_frames_warning_is_shown_only_for_affected_model(cli, server):
    command = f"{CAPTION_COMMAND} --base-url {server.url}/v1 --model"
    assert "hallucinated" not in cli(command, "multimodal").err
    server.respond = lambda call: MockResponse("A sunny beach.", prompt_tokens=len(call.texts[-1]) // 4 + 10)
    for _ in ("uncached", "cached"):
        assert "hallucinated" in cli(command, "text-only").err
    assert "hallucinated" not in cli(command, "multimodal").err


@pytest.fixture
def custom_server_command(server, monkeypatch):
    monkeypatch.setenv("CUSTOM_KEY", "custom-key")
    return f"{CAPTION_COMMAND} --model mine --base-url {server.url}/v1 --api-key-env CUSTOM_KEY"


def test_vendor_refinement_model_with_base_url_requires_provider_prefix(cli, custom_server_command):
    assert "--refine anthropic:" in cli.error(custom_server_command, "--refine", "claude-haiku-5-5")


def test_prefixed_refinement_model_uses_its_provider_and_key(cli, server, custom_server_command):
    cli(custom_server_command, "--refine", "anthropic:claude-haiku-5-5")
    assert {(call.provider, call.headers["Authorization"]) for call in server.calls} == {
        ("openai", "Bearer custom-key"),
        ("anthropic", "Bearer sk-planted-anthropic"),
    }


def test_api_key_shared_by_two_providers_is_rejected(cli, monkeypatch):
    monkeypatch.setenv("CUSTOM_KEY", "custom-key")
    message = cli.error(f"{CAPTION_COMMAND} --model gpt-4o --refine groq:a --api-key-env CUSTOM_KEY")
    assert "two providers" in message


PRICED_MODEL = "claude-sonnet-4-6"


@pytest.fixture
def priced_command():
    """A command that describes 20 images with `PRICED_MODEL`."""
    write_distinct_images(20)
    return f"{CAPTION_COMMAND} --model {PRICED_MODEL}"


def test_dry_run_estimates_both_stages_without_side_effects(cli, server, priced_command):
    draft_estimate, refinement_estimate = cli.json(priced_command, "--refine", "gpt-4o", "--dry-run")
    assert (draft_estimate["to_send"], refinement_estimate["to_send"]) == (20, 20)
    assert refinement_estimate["cost"] > 0
    assert not server.calls
    assert not Path("runs").exists()
    assert not Path(OUTPUT_PATH).exists()


def test_dry_run_counts_frame_tokens(cli, server, priced_command):
    [estimate] = cli.json(priced_command, "--dry-run")
    cli(priced_command)
    assert estimate["input_tokens"] == pytest.approx(sum(call.tokens for call in server.calls), rel=0.25)


def test_max_cost_counts_frame_tokens(cli, server, priced_command):
    assert "--max-cost" in cli.error(priced_command, "--max-cost", 0.012, "--max-tokens", 20, status=1)
    usages = [genai_prices.Usage(input_tokens=call.tokens, output_tokens=5) for call in server.calls]
    cost = sum(float(genai_prices.calc_price(usage, PRICED_MODEL).total_price) for usage in usages)
    assert 0 < cost <= 0.012
    assert set(read_column("description_cause")) == {"", "failed"}


def test_rerun_resumes_after_max_cost(cli, server, priced_command):
    cli(priced_command, "--max-cost", 0.012, "--max-tokens", 20, status=1)
    cli(priced_command)
    assert len(server.calls) == 20
    assert set(read_column("description_cause")) == {""}
    assert cli.json(priced_command, "--dry-run")[0]["to_send"] == 0


def test_custom_templates_are_used_in_both_stages(cli, server):
    Path("draft.jinja").write_text("{% macro system() %}Be brief.{% endmacro %}ነዚ {{ kind }} ግለጽ", "utf-8")
    Path("edit.jinja").write_text("Draft: {{ draft }}")
    options = "--model claude-haiku-5-5 --prompt draft.jinja --refine gpt-4o --refine-prompt edit.jinja"
    cli(f"{CAPTION_COMMAND} {options}")
    assert {tuple(call.texts) for call in server.calls[:2]} == {
        ("Be brief.", "ነዚ video ግለጽ"),
        ("Be brief.", "ነዚ image ግለጽ"),
    }
    assert read_column("description")[1] == "Refined: It turns green."


def test_caption_template_is_not_classification_template(cli):
    assert "No template 'describe'" in cli.error("prompt --benchmark demo --prompt describe")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--media-column film", "with --media-column"),
        ("--media-column label", "No file in the column can be read"),
        ("--refine gpt-4o --title-column name", "with --title-column"),
        ("--refine gemini-3-flash", "GEMINI_API_KEY"),
        ("--title-column title", "Add --refine"),
        ("--model gpt-4o,gpt-4.1", "does not run a grid"),
        ("--model vllm:some/model", "vllm serve"),
        ("--prompt absent.jinja", "The template 'absent.jinja' does not exist"),
        ("--prompt title.jinja", "It can use kind"),
        ("--refine gpt-4o --refine-prompt title.jinja", "does not include the draft"),
        (f"--output {INPUT_PATH}", "one of the inputs"),
        ("--output existing.csv", "may hold your work"),
        ("--output out.mp4", "Cannot infer the output format"),
    ],
)
def test_invalid_input_is_rejected_before_sending(cli, server, options, expected_message):
    Path("title.jinja").write_text("{{ title }}")
    write_csv("existing.csv", make_comment_rows(9))
    assert expected_message in cli.error(f"{CAPTION_COMMAND} --model gpt-4o {options}")
    assert not server.calls


@pytest.fixture
def completed_command(cli, media_files):
    """A command that has already written its output file."""
    command = f"{CAPTION_COMMAND} --model gpt-4o"
    cli(command)
    return command


def test_output_is_not_replaced_by_fewer_rows(cli, completed_command):
    assert "would leave 1" in cli.error(completed_command, "--limit", 1)


def test_output_is_not_replaced_by_fewer_descriptions(cli, completed_command):
    Path("data/b.jpg").unlink()
    assert "would leave 2" in cli.error(completed_command)


def test_edited_output_is_not_overwritten(cli, completed_command):
    Path(OUTPUT_PATH).write_text(Path(OUTPUT_PATH).read_text().replace("green", "lime"))
    assert "was edited" in cli.error(completed_command)
    assert read_column("description")[1] == "It turns lime."


def test_existing_description_column_is_not_shadowed(cli):
    write_csv(INPUT_PATH, [{"video": "b.jpg", "description": "The uploader's."}])
    assert "'description_'" in cli(f"{CAPTION_COMMAND} --model gpt-4o").out
    assert read_column("description_") == ["It turns green."]


def test_formula_in_description_is_escaped_in_csv(cli, server):
    server.respond = lambda call: "=SUM(A1) is on a board."
    cli(f"{CAPTION_COMMAND} --model gpt-4o")
    assert read_column("description") == ["'=SUM(A1) is on a board."] * 3


def test_jsonl_output_preserves_text_cells(cli, server):
    write_csv(INPUT_PATH, [{"id": "007", "video": "b.jpg", "description": "The uploader's."}])
    server.respond = lambda call: "=SUM(A1) is on a board."
    cli(f"{CAPTION_COMMAND} --model gpt-4o --column scene --output out.jsonl")
    [row] = read_jsonl("out.jsonl")
    assert row["id"] == "007"
    assert row["description"] == "The uploader's."
    assert row["scene"] == "=SUM(A1) is on a board."


def test_dataframe_input_returns_rows():
    data = pandas.DataFrame({"file": [Path("data/b.jpg"), None]})
    results = harness.caption("gpt-4o", data=data, media_column="file", refine=lambda messages: "Better.")
    assert results.to_frame().description_cause.tolist() == ["", "no_file"]
    assert results.records[0]["description"] == "Better."


def test_local_text_only_model_is_rejected(cli, tiny_models):
    message = cli.error(f"{CAPTION_COMMAND} --max-tokens 4 --model", tiny_models.create_decoder())
    assert "does not accept images" in message


def test_local_model_response_is_truncated_at_max_tokens(cli):
    from tests.tiny_vision import create_vision_model

    cli(f"{CAPTION_COMMAND} --max-tokens 4 --model", create_vision_model("random-weights"))
    assert set(read_column("description_cause")) == {"truncated"}


def test_local_models_run_both_stages(cli, tiny_models):
    from tests.tiny_vision import create_vision_model

    draft_model = create_vision_model("scripted", fixed_response="A.")
    refinement_model = tiny_models.create_scripted_model("plain", "\nok<end>")
    cli(f"{CAPTION_COMMAND} --max-tokens 4 --model", draft_model, "--refine", refinement_model)
    assert read_column("description_draft") == ["A."] * 3
    assert read_column("description") == ["ok"] * 3


def write_study(extra_ablate_line=""):
    """Write paper.toml, whose `ablate` step reads the output of the `caption` step that follows it."""
    write_media_table(*["clips/a.mp4", "b.jpg"] * 15)
    Path("videos.toml").write_text(
        f'name = "videos"\n[data]\ntest = "{OUTPUT_PATH}"\n[context]\ndescription = "description"\n'
        '[tasks.tone]\ncolumn = "label"\nlabels = ["rude", "kind"]\n'
    )
    Path("paper.toml").write_text(
        'benchmark = "videos.toml"\nprompt = "chat"\nlimit = 10\n'
        f'[[steps]]\ncommand = "ablate"\nmodel = "gpt-4o"\n{extra_ablate_line}\n'
        f'[[steps]]\ncommand = "caption"\nmodel = "gpt-4o"\ndata = "{INPUT_PATH}"\nmedia_column = "video"\n'
        f'output = "{OUTPUT_PATH}"\n'
    )


def test_study_validates_options_before_captioning(cli, server):
    write_study('decode = "guess"')
    assert "Step 1" in cli.error("study paper.toml")
    assert not server.calls


def test_study_dry_run_counts_caption_requests(cli, server):
    write_study()
    assert cli.json("study paper.toml --dry-run")[0]["to_send"] == 2
    assert not server.calls


def test_study_max_cost_applies_to_caption_step(cli, server):
    write_study()
    assert "Step 2" in cli.error("study paper.toml --max-cost 0.001", status=1)
    assert not server.calls


def test_study_runs_caption_before_ablation(cli, server):
    write_study()
    cli("study paper.toml")
    assert len(read_csv(OUTPUT_PATH)) == 30
    assert len(server.calls) == 22
    assert sum("Description: It turns" in call.texts[-1] for call in server.calls) == 10


def test_study_rerun_sends_no_requests(cli, server):
    write_study()
    cli("study paper.toml")
    cli("study paper.toml")
    assert len(server.calls) == 22


def test_study_rebuild_skips_caption_step(cli, server):
    write_study()
    cli("study paper.toml")
    assert "(caption) is skipped" in cli("study paper.toml --rebuild").err
    assert len(server.calls) == 22
