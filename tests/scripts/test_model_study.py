import json

import checkpoint
import experiments
import jax
import language_model
import numpy as np
import pytest
import study
import typer
from safetensors.numpy import save_file
from typer.testing import CliRunner

import ascendjax as aj

WORDS = ["the", "tide", "is", "high", "low", "[bold]"]


@pytest.fixture
def folder(tmp_path, rng):
    """A two-layer Llama with random weights, saved as the hub saves one."""
    settings = {
        "model_type": "llama",
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 16,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    }
    layer = {"input_layernorm": (8,), "post_attention_layernorm": (8,), "mlp.down_proj": (8, 16)}
    layer |= {f"self_attn.{n}_proj": (4 if n in "kv" else 8, 8) for n in "qkvo"}
    layer |= {f"mlp.{n}_proj": (16, 8) for n in ("gate", "up")}
    shapes = {f"layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (len(WORDS), 8), "norm": (8,)}
    tensors = {f"model.{n}.weight": rng.standard_normal(s, np.float32) for n, s in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(settings))
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[bold]"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tmp_path


def run(folder, *arguments):
    app = typer.Typer()
    app.command()(study.main)
    options = ["--model", folder, "--plot", folder / "plot.png", "--recipe", "int8", *arguments]
    return CliRunner().invoke(app, list(map(str, options)))


def table_row(result, start):
    lines = (" ".join(line.split()) for line in result.stdout.splitlines())
    return next(line for line in lines if line.startswith(f"{start} ")).removeprefix(start).split()


def test_a_study_of_a_folder_and_a_text(folder):
    text = folder / "text.txt"
    text.write_text("the tide is high\r\nthe tide is low the", "utf-8-sig")
    assert checkpoint.tokenize(folder, text).tolist() == [0, 1, 2, 3, 0, 1, 2, 4, 0]
    result = run(folder, "--text", text, "--results", folder / "results.json")
    assert result.exit_code == 0, result.output
    assert "the first 4 of 9 tokens" in result.stdout
    assert 0.2 < float(table_row(result, "int8")[2].rstrip("%")) < 3
    assert (folder / "plot.png").read_bytes().startswith(b"\x89PNG")


def save_quantized(folder, change=lambda name, w: w, last="_proj.weight"):
    """Saves the model in `folder / "w8a8"`, with int8 for the weights whose names end in `last`."""
    int8, params = aj.Recipe.preset("int8"), {}
    for name, w in aj.files.load_checkpoint(folder).items():
        params[name] = w = change(name, np.asarray(w))
        if name.endswith(last):
            params[name] = aj.QuantizedLinear(aj.quantize(w, int8.w, axis=-1), int8, dtype=w.dtype)
    config = json.loads((folder / "config.json").read_bytes())
    aj.files.save_checkpoint(folder / "w8a8", params, format="compressed-tensors", config=config)
    return folder / "w8a8"


@pytest.mark.thorough
def test_a_quantized_folder_scores_as_its_recipe_does(folder):
    def move_a_factor_into_the_norm(name, w):
        factors = {"post_attention_layernorm": 0.25, "gate_proj": 4, "up_proj": 4}
        return w * factors.get(name.split(".")[-2], 1)

    quantized, results = save_quantized(folder, move_a_factor_into_the_norm), folder / "out.json"
    (folder / "text.txt").write_text("the tide is high the tide is low the")
    options = ["--text", folder / "text.txt", "--quantized", quantized, "--results", results]
    result = run(folder, *options)
    assert result.exit_code == 0, result.output
    rows = json.loads(results.read_bytes())["rows"]
    actual, expected = (np.hstack(list(rows[name].values())) for name in (f"{quantized}/", "int8"))
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"change": lambda name, w: -w}, "another embedding"),
        ({"last": "0.mlp.up_proj.weight"}, "mlp.up_proj differs between layers"),
    ],
)
def test_a_quantized_folder_that_does_not_fit_is_refused(folder, options, message):
    with pytest.raises(aj.AscendError, match=message):
        checkpoint.load_quantized(save_quantized(folder, **options), *checkpoint.load(folder))


def test_a_study_resumes_where_it_was_stopped(tmp_path):
    def fail():
        raise KeyboardInterrupt

    path = tmp_path / "results.json"
    first, second = (experiments.Result(kl, 1.0, [0.1], [0.2]) for kl in (0.5, 0.25))
    with pytest.raises(KeyboardInterrupt):
        study.run_all({"a": lambda: first, "b": fail}, path, {"text": "mine"})
    resumed = study.run_all({"a": fail, "b": lambda: second}, path, {"text": "mine"})
    assert resumed == {"a": first, "b": second}
    with pytest.raises(aj.AscendError, match="no results for this model and text"):
        study.run_all({"a": fail}, path, {"text": "another"})


def test_no_token_is_both_scored_and_calibrated_on():
    scored, held_out = study.windows(np.arange(2973), 2048, 8192)
    assert scored.tolist() == np.arange(2048).reshape(8, 256).tolist()
    assert held_out.tolist() == np.arange(2304, 2816).reshape(2, 256).tolist()


@pytest.mark.slow
def test_static_scales_and_cards(folder, monkeypatch):
    for module in (study, study.report):
        monkeypatch.setattr(module, "CARD_ROWS", [("int8", "A2", "aiv")])
    names = ["int8_static", "int8_static_zero_point", "int8_static_except_down"]
    (folder / "text.txt").write_text("the tide is high the tide is low " * 8)
    options = [f"--recipe={name}" for name in names] + ["--results", folder / "results.json"]
    result = run(folder, "--text", folder / "text.txt", "--cards", *options)
    assert result.exit_code == 0, result.output
    rows = json.loads((folder / "results.json").read_bytes())["rows"]
    assert len({rows[name]["kl"] for name in ("int8", *names)}) == 4
    on_cards = list(map(float, table_row(result, "int8 A2 aiv")))
    assert len(set(on_cards)) == len(experiments.CARDS) and 0 < min(on_cards) < max(on_cards) < 0.1


@pytest.mark.slow
def test_padding_for_cards_changes_no_output(folder, rng):
    config, weights = checkpoint.load(folder)
    padded = {"layers": experiments.padded_mlps(weights["layers"])}
    assert padded["layers"]["down"]["weight"].shape == (2, 8 * 256, 8)
    x = rng.standard_normal((2, 1, 4, 8), np.float32)
    actual, expected = (language_model.each_mlp(config, w, x) for w in (padded, weights))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_scores():
    def trace(probabilities, vectors):
        per_layer = np.float32([[vectors]])
        return language_model.Trace(np.log(np.float32([probabilities])), *[per_layer] * 3)

    result = experiments.score(
        trace([[0.75, 0.25], [0.9, 0.1]], [[3, 4], [1, 0]]),
        trace([[0.4, 0.6], [0.9, 0.1]], [[3, 5], [1, 0]]),
    )
    kl = (0.75 * np.log(0.75 / 0.4) + 0.25 * np.log(0.25 / 0.6)) / 2
    np.testing.assert_allclose(np.hstack(result), [kl, 0.5, 0.1, 0.1], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("text.txt", "the tide is high".encode("utf-16"), "not UTF-8"),
        ("text.txt", b"", "holds 0 tokens"),
        ("plot.png", b"mine", "Pass --force"),
        ("config.json", b'{"model_type": "bert"}', "model_type is 'bert'"),
        ("config.json", b'{"model_type": "llama", "mlp_bias": true}', "mlp_bias is True"),
        ("config.json", b"{", "damaged"),
        ("model.safetensors", b"cut short", "damaged"),
    ],
)
def test_refusals(folder, name, content, message):
    (folder / "text.txt").write_text("the tide is high")
    (folder / name).write_bytes(content)
    result = run(folder, "--text", folder / "text.txt")
    assert result.exit_code == 2 and message in result.stderr
    assert (folder / name).read_bytes() == content


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_float32_matches_the_models_own_implementation(name):
    import torch
    import transformers

    folder = checkpoint.locate(name)
    tokens = checkpoint.tokenize(folder, study.BUILT_IN_TEXT)[None, :128]
    config, weights = checkpoint.load(folder)
    forward = jax.jit(language_model.forward, static_argnums=0)
    actual = np.asarray(forward(config, weights, tokens).logits)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor(tokens).long()).logits.numpy()
    print(f"{name}: logits differ by at most {np.abs(actual - expected).max():.1e}")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-3)
