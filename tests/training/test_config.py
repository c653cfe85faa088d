from pathlib import Path

import pytest
import yaml

from vin.errors import InputError
from vin.training.config import SHIPPED, build, find_config, parse_settings, read_config
from vin.training.revisit.settings import RevisitSettings


def parse(*words):
    return parse_settings(RevisitSettings, ["--config", "tiny.yaml", *words])


def test_overrides_reach_any_depth_and_keep_their_neighbours(project):
    settings = parse(
        *("--optimizer.lr", "1e-4", "--data.yard.ranges.noise=[0, 2]", "--name", "007"),
        *("--memory.init_args.shift", "-3", "--data.more.world", "yard", "--exam", "true"),
    )
    assert (settings.optimizer.lr, settings.name, settings.exam) == (1e-4, "007", True)
    assert settings.sources()["yard"].ranges == {"frames": 12, "steps_per_lap": [8, 10], "noise": [0, 2]}
    assert settings.memory.init_args == {"shift": -3} and list(settings.sources()) == ["yard", "more"]


def test_the_saved_config_gives_the_same_settings(project):
    settings = parse("--optimizer.lr", "1e-5", "--name", "1e3", "--optimizer.rates", "{'decoder.*': 0.5}")
    Path("saved.yaml").write_text(settings.to_yaml())
    assert parse_settings(RevisitSettings, ["--config", "saved.yaml"]) == settings


def test_a_config_replaces_sections_of_its_base(project):
    Path("yard.yaml").write_text("base: tiny\ntrainer: {max_minutes: 2}")
    settings = parse_settings(RevisitSettings, ["--config", "yard.yaml"])
    assert (settings.name, settings.trainer.max_steps, settings.data) == ("yard", None, parse().data)
    Path("yard.yaml").write_text("base: yard")
    assert read_config(["--config", "yard.yaml"]) == read_config(["--config", "configs/yard.yaml"])
    Path("tiny.yaml").write_text("base: tiny")
    with pytest.raises(InputError, match="its base tiny is missing or leads back"):
        parse()


def test_a_dotted_name_changes_one_setting_of_the_base_and_nothing_that_shares_its_anchor(project):
    Path("first.yaml").write_text("data: {one: &same {world: yard}, two: *same}")
    Path("second.yaml").write_text("base: first\ndata.one.share: 2")
    data = read_config(["--config", "second.yaml", "--data.two.questions", "3"])["data"]
    assert data == {"one": {"world": "yard", "share": 2}, "two": {"world": "yard", "questions": 3}}


def test_an_optional_source_counts_once_it_has_a_path(project):
    assert list(parse("--data.mine.optional", "true").sources()) == ["yard"]
    assert list(parse("--data.mine.optional", "true", "--data.mine.path", "here").sources()) == ["yard", "mine"]


def test_a_file_with_a_bom_and_crlf_reads_as_the_clean_one(project):
    clean = parse()
    Path("tiny.yaml").write_bytes(b"\xef\xbb\xbf" + Path("tiny.yaml").read_bytes().replace(b"\n", b"\r\n"))
    assert parse() == clean


def test_shipped_configs_are_found_outside_the_checkout_unless_a_file_has_that_name(project):
    for name in ("yard", "yard.yaml", "configs/yard.yaml"):
        assert find_config(name) == SHIPPED / "yard.yaml"
    for name in ("gru", "rivals/gru", "configs/gru.yaml", "configs/rivals/gru.yaml"):
        assert find_config(name) == SHIPPED / "rivals/gru.yaml"
    with pytest.raises(InputError, match=r"no such config.*recordings"):
        find_config("elsewhere/yard.yaml")
    Path("yard.yaml").write_text("seed: 3")
    assert read_config(["--config", "yard.yaml"]) == {"name": "yard", "seed": 3}


@pytest.mark.parametrize("path", sorted(SHIPPED.rglob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_revisit_config_is_valid(path):
    config = read_config(["--config", str(path)])
    if config.get("experiment", "revisit") != "revisit":
        pytest.skip("another experiment's")
    for source in config["data"].values():
        if "path" in source:
            source["path"] = "somewhere"
    assert build(RevisitSettings, config).sources()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--trainer.steps 3", "trainer.steps: there is no such setting; trainer has max_steps"),
        ("--trainer.max_steps many", "trainer.max_steps: got 'many'"),
        ("--trainer.max_steps -1", "trainer.max_steps: got -1"),
        ("--trainer 3", "trainer: got 3"),
        ("--optimizer.lr .nan", "optimizer.lr: got nan"),
        ("--optimizer.lr null", "optimizer.lr: got nothing"),
        ("--seed -1", "seed: got -1"),
        ("--seed", "--seed: it needs a value"),
        ("--seed 1 --seed.x 1", "no settings inside"),
        ("--seed [1", "not valid YAML"),
        ("stray", "not an option"),
        ("--data.yard.world moon", "data.yard.world: got 'moon'"),
        ("--data.yard.lookahead [5,2]", r"data.yard.lookahead: got \[5, 2\]"),
        ("--data.yard null", "no source"),
        ("--data.mine.path x --data.mine.augment.zoom 0.5", "data.mine.augment.zoom: got 0.5"),
        ("--data.mine.frames 8", "--data.mine.path DIR"),
        ("--memory.class_path null", "memory: none is named"),
        ("--resume nowhere", "needs the folder of a run"),
    ],
)
def test_a_bad_setting_is_named(project, words, message):
    with pytest.raises(InputError, match=message):
        parse(*words.split())


@pytest.mark.parametrize("text", ["", "- a list", "a: [", "\0\1", "seed: !!python/name:os.getcwd", yaml.dump({1: 2})])
def test_a_bad_file_is_refused(project, text):
    Path("tiny.yaml").write_text(text)
    with pytest.raises(InputError):
        parse()


def test_a_key_that_is_set_twice_is_refused_with_its_line(project):
    Path("tiny.yaml").write_text("data:\n  yard: {world: yard}\n  yard: {questions: 2}\n")
    with pytest.raises(InputError, match="line 3: yard is set twice"):
        parse()
