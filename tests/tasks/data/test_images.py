"""Records with images: where they are, which are refused, and the benchmarks that have them."""

import base64
import io
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from scipy import ndimage
from vision.seeing import encoded, noise

from stridewise.analysis.duplicates import count_duplicates, count_overlap
from stridewise.tasks.data import images, problems
from stridewise.tasks.data.problems import DataSettings, load_problems
from stridewise.tasks.synthetic import shapes
from stridewise.utils.errors import InputError

A, B, C = (noise(seed) for seed in range(3))


@pytest.fixture
def one(save, load):
    """The problem of one record, in a folder with three images."""
    for name, image in {"a.png": A, "in/b, c.png": B, "c.png": C}.items():
        save(f"set/{name}", image)
    return lambda **fields: load(save("set/data.jsonl", [{"question": "Q?", "answer": 1, **fields}]))[0]


def parquet(path, rows):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def stored(image):
    return {"bytes": image, "path": "gone.png"}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"image": "a.png"}, [A]),
        ({"Image Path": ' "in\\b, c.png" '}, [B]),
        ({"images": ["c.png", {"bytes": None, "path": "a.png"}]}, [C, A]),
        ({"images": "['c.png', 'a.png']"}, [C, A]),
        ({"images": "c.png; in/b, c.png|a.png"}, [C, B, A]),
        ({"image_10": "a.png", "image_2": "c.png", "image_3": None}, [C, A]),
        ({"right_image": "a.png", "left_image": "c.png"}, [C, A]),
        ({"image": base64.b64encode(A).decode()}, [A]),
        ({"image_url": "data:image/png;base64," + base64.b64encode(A).decode()}, [A]),
        ({"image": "a.png", "image_url": "https://example.invalid/a.png"}, [A]),
        ({"file_name": "a.png"}, [A]),
        ({"file_name": "notes.txt", "image_id": 7}, []),
        ({"image": ""}, []),
    ],
)
def test_images_as_people_name_them(one, fields, expected):
    assert list(one(**fields).images) == expected


@pytest.mark.parametrize(
    ("question", "more", "text", "order"),
    [
        ("<image 2> or <image_1>?", {}, "<image> or <image>?", [C, A]),
        ("<image 2>, and <image 2> again", {}, "image 2 <image>, and image 2 again", [A, C]),
        ("Is <image> larger?", {}, "Is <image> larger?", [A, C]),
        ("<image 1>?", {"explanation": "See <image 2>."}, "<image>?", [A]),
    ],
)
def test_marks_place_the_images(one, question, more, text, order):
    problem = one(question=question, image_1="a.png", image_2="c.png", **more)
    assert (problem.question, list(problem.images)) == (text, order)


def test_conversations_have_image_parts_and_a_text_may_speak_of_the_tag(one):
    def chat(part):
        return [{"role": "user", "content": [{"type": "text", "text": "See"}, part]}]

    for problem in (
        one(question=chat({"type": "image", "text": None}), images=["a.png"]),
        one(question=chat({"type": "image", "image": "a.png"})),
        one(question=chat({"type": "image_url", "image_url": {"url": "a.png"}})),
    ):
        assert (problem.question, problem.images) == ("See<image>", (A,))
    assert one(question="What is SVG's <image>?").images == ()
    with pytest.raises(InputError, match="line 1: its text has places for 1 images, but it has 0"):
        one(question=chat({"type": "image"}))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is no file. Fix the path"),
        (b"", "is no PNG"),
        (b"<svg/>", "is no PNG"),
        (A[: len(A) // 2], "is damaged"),
        (encoded(Image.open(io.BytesIO(noise(0, 200, 200))), "JPEG")[:-3000], "is damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is only a Git LFS pointer"),
        (encoded(Image.new("1", (8193, 8192))), "has over 67,108,864 pixels"),
        (encoded(Image.new("1", (402, 2))), "is over 200 times as long"),
    ],
    ids=range(8),
)
def test_a_bad_image_names_its_record(one, save, content, message):
    if content is not None:
        save("set/bad.png", content)
    with pytest.raises(InputError, match=rf"^data.jsonl, line 1: its image 'bad.png' {message}"):
        one(image="bad.png")


def test_other_faults_name_the_record(one, monkeypatch):
    for fields, message in [
        ({"image": "https://example.invalid/a.png"}, "none is fetched"),
        ({"image": "in"}, "is no file"),
        ({"image": "a\0.png"}, "is no file"),
        ({"image": {"size": 3}}, "is no image"),
        ({"question": "<image 2>?", "image_1": "a.png"}, "has no such image"),
    ]:
        with pytest.raises(InputError, match=f"line 1: .*{message}"):
            one(**fields)
    monkeypatch.setattr(images, "MAX_BYTES", len(A) - 1)
    with pytest.raises(InputError, match="is larger than"):
        one(image="a.png")


def saved_as(kind):
    """Black on the left and white on the right, 32 by 16, as different programs save that."""
    right = np.arange(32)[None].repeat(16, 0) >= 16
    grey = Image.fromarray(right.astype(np.uint8) * 255)
    if kind == "deep":
        return encoded(Image.fromarray(right.astype(np.uint16) * 3000 + 1000))
    if kind == "clear":
        return encoded(Image.merge("RGBA", [Image.new("L", grey.size)] * 3 + [grey.point(lambda v: 255 - v)]))
    if kind == "clear palette":
        return encoded(Image.fromarray(right.astype(np.uint8)).convert("P"), transparency=1)
    if kind.startswith("turned"):
        exif = Image.Exif()
        exif[0x0112] = 6
        return encoded(grey.rotate(90, expand=True), kind.split()[1], exif=exif)
    mode, form = kind.split()
    return encoded(grey.convert(mode), form)


@pytest.mark.parametrize(
    "kind",
    [
        *("L PNG", "1 BMP", "P GIF", "LA PNG", "CMYK JPEG", "CMYK TIFF", "RGB WEBP", "deep", "clear", "clear palette"),
        *("turned JPEG", "turned PNG", "turned TIFF", "turned WEBP"),
    ],
)
def test_the_model_sees_what_a_person_sees(one, save, kind):
    from stridewise.engine.model.image_processor import upright_size
    from stridewise.utils.images import upright

    save("set/picture", saved_as(kind))
    [image] = one(image="picture").images
    seen = np.asarray(upright(image))
    assert seen.shape == (*upright_size(image), 3) == (16, 32, 3)
    assert seen[:, :14].max() < 10 and seen[:, 18:].min() > 245


def test_parquet_and_datasets_hold_the_bytes(tmp_path, load):
    datasets = pytest.importorskip("datasets")
    rows = [{"problem": "<image>Q?", "answer": "1", "images": [stored(A), stored(B)]}]
    assert load(parquet(tmp_path / "a.parquet", rows))[0].images == (A, B)
    assert load(parquet(tmp_path / "b.parquet", [{"problem": "Q?", "answer": "1", "image": C}]))[0].images == (C,)
    (tmp_path / "a.png").write_bytes(A)
    made = datasets.Dataset.from_list([{"question": "Q?", "answer": "1", "image": str(tmp_path / "a.png")}])
    made.cast_column("image", datasets.Image()).save_to_disk(tmp_path / "saved")
    (tmp_path / "a.png").unlink()
    assert load(tmp_path / "saved")[0].images == (A,)


def test_the_digest_and_the_repeats_cover_images(one, save, tmp_path):
    first, other, same = one(image="a.png"), one(image="c.png"), one(image=base64.b64encode(A).decode())
    assert (count_duplicates([first, other, same]), count_overlap([first], [other, same])) == (1, 1)
    file = save("set/data.jsonl", [{"question": "Q?", "answer": 1, "image": "a.png"}])
    before = load_problems(file, DataSettings(), False).digest
    save("set/a.png", B)
    assert load_problems(file, DataSettings(), False).digest != before


def test_mmmu_as_the_hub_has_it(tmp_path, load, monkeypatch):
    def row(number, options, answer):
        fields = {"question": "See <image 1>.", "options": options, "answer": answer, "explanation": "As <image 2>."}
        return {"id": f"validation_Art_Theory_{number}", **fields, "image_1": stored(A), "image_2": stored(B)}

    rows = [row(1, "['x', 'y']", "B"), row(2, "[]", "3.5"), row(3, "[]", "['24/7', '3.429']"), row(4, "[]", "Tampa")]
    file = parquet(tmp_path / "Art_Theory" / "validation-00000-of-00001.parquet", rows)
    parquet(tmp_path / "Art_Theory" / "test-00000-of-00001.parquet", [row(1, "['x', 'y']", "?")])
    monkeypatch.setattr(problems, "fetch_files", lambda _, pattern: sorted(tmp_path.glob(pattern)))
    for source in ("mmmu", f"mmmu={tmp_path}"):
        found = load(source, held_out=True)
        assert [(p.answer, p.grader) for p in found] == [
            ("B", "choice"),
            ("3.5", "math"),
            ("24/7", "text"),
            ("Tampa", "text"),
        ]
        assert {(p.subject, p.images) for p in found} == {("Art Theory", (A,))}
        assert found[0].id == f"Art_Theory/{file.name}, row 1" and found[2].grading == {"aliases": ["3.429"]}
        assert "A. x\nB. y" in found[0].question and ["letter" in p.question for p in found[:2]] == [True, False]
    with pytest.raises(InputError, match="row 1: its answer is withheld"):
        load(f"mmmu={tmp_path}", held_out=True, split="test")


def test_the_other_hub_layouts(tmp_path, load):
    def first(name, **row):
        return load(f"{name}{parquet(tmp_path / 'a.parquet', [row])}")[0]

    vision = first("mmmu-pro=", id="test_Music_1", image=stored(A), options="['x', 'y']", answer="A", subject="Music")
    assert (vision.images, vision.answer, vision.subject) == ((A,), "A", "Music")
    fields = {"pid": "1", "context": "Given <image_1>.", "question": "Which?", "type": "Multiple Choice"}
    emma = first("", **fields, options=["<image_2>", "no"], answer="B", image_1=stored(A), image_2=stored(B))
    assert emma.question.startswith("Given <image>.\n\nWhich?\n\nA. <image>\nB. no") and emma.images == (A, B)
    mantis = first("nlvr2=", question="True?", options=["True", "False"], answer="B", images=[stored(B), stored(A)])
    assert (mantis.images, mantis.answer, mantis.grader) == ((B, A), "B", "choice")
    pair = first("nlvr2=", question="Two dogs.", answer="True", right_image=stored(A), left_image=stored(B))
    assert (pair.images, pair.answer, pair.grader) == ((B, A), "yes", "text")


def test_nlvr2_as_its_makers_publish_it(save, load):
    row = {
        "identifier": "dev-850-0-1",
        "sentence": "Two dogs.",
        "label": "False",
        "left_url": "https://example.invalid",
    }
    file = save("dev.json", [row])
    with pytest.raises(InputError, match=r"line 1: its image, dev-850-0-img0.png, is not in"):
        load(file)
    save("dev/dev-850-0-img0.png", A)
    save("dev/dev-850-0-img1.png", B)
    assert [(p.images, p.answer) for p in load(file)] == [((A, B), "no")]
    with pytest.raises(InputError, match="nlvr has no hub copy"):
        load("nlvr")


def test_the_public_samples(shared, load):
    folder = shared / "data" / "mmmu_pro"
    found = load(f"mmmu-pro={folder}", held_out=True)
    assert Counter(p.subject for p in found) == {
        "Clinical Medicine": 4,
        "Energy and Power": 4,
        "Music": 2,
        "Biology": 1,
    }
    assert list(found[5].images) == [(folder / f"images/test_Music_251_{n}.png").read_bytes() for n in (1, 4, 2, 5, 3)]

    folder = shared / "data" / "nlvr"
    rows = [json.loads(line) for line in (folder / "test" / "test.json").read_text().splitlines()]
    for problem, row in zip(load(f"nlvr={folder}", held_out=True), rows, strict=True):
        [file] = folder.glob(f"test/images/*/test-{row['identifier']}-0.png")
        assert problem.images == (file.read_bytes(),) and (problem.answer == "yes") == (row["label"] == "true")


def test_shapes_are_answered_by_their_pixels_and_the_splits_share_nothing(load, monkeypatch):
    monkeypatch.setattr(shapes, "SIZES", {False: 96, True: 48})
    training, held_out = load("shapes"), load("shapes", held_out=True)
    assert [p.images for p in load("shapes")] == [p.images for p in training]
    assert Counter((p.subject, p.answer) for p in held_out).most_common()[-1][1] == 6

    def rollout_context(problem):
        pixels, found = np.asarray(Image.open(io.BytesIO(problem.images[0])).convert("RGB")), set()
        for colour, value in shapes.COLOURS.items():
            mask = (pixels == value).all(-1)
            for box in ndimage.find_objects(ndimage.label(mask)[0]):
                kind = ("triangle", "circle", "square")[np.searchsorted([0.65, 0.9], mask[box].mean())]
                found.add((box[0].start // 85, box[1].start // 85, kind, colour))
        wanted = problem.question.split()[2]
        assert sum(wanted in (kind + "s", colour) for _, _, kind, colour in found) == int(problem.answer)
        return frozenset(found)

    assert not set(map(rollout_context, training)) & set(map(rollout_context, held_out))
