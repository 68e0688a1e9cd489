"""The folder that a fit's ranks share on an executor."""

from pathlib import Path

from sparktrain.strategies.ring.kept import KeptFolder


def test_a_rank_can_write_while_another_ends_the_fit(tmp_path, monkeypatch):
    folder, mkdir, removals = KeptFolder("token", str(tmp_path)), Path.mkdir, []

    def make_and_lose(path, *args, **options):
        mkdir(path, *args, **options)
        if len(removals) < 3:
            removals.append(folder.remove())

    monkeypatch.setattr(Path, "mkdir", make_and_lose)
    with folder.create("slices") as file:
        file.write(b"whole")
        folder.remove()
    with file:
        file.seek(0)
        assert (file.read(), len(removals), list(tmp_path.iterdir())) == (b"whole", 3, [])
