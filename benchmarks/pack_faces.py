"""A random sample of UTKFace at 96 pixels, as large as fits into an archive of so many bytes."""

import argparse
import io
import random
import tarfile
from pathlib import Path

from PIL import Image

SIZE = 96
RESERVE = 256 * 1024  # for what the compressor still holds, one more face, and the archive's end


def shrunk(path):
    with Image.open(path) as image:
        if max(image.size) <= SIZE:
            return path.read_bytes()
        content = io.BytesIO()
        image.convert("RGB").resize((SIZE, SIZE), Image.BICUBIC).save(content, "JPEG", quality=85)
        return content.getvalue()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("archive", type=Path)
    parser.add_argument("bytes", type=int)
    arguments = parser.parse_args()
    # Some downloads hold the same faces in several folders.
    faces = sorted({path.name: path for path in arguments.root.rglob("*.chip.jpg")}.values())
    if not faces or arguments.bytes < 2 * RESERVE:
        parser.error("there is no room for faces" if faces else "the folder has no UTKFace crops")
    random.Random(0).shuffle(faces)
    with arguments.archive.open("wb") as file, tarfile.open(mode="w:gz", fileobj=file) as archive:
        for path in faces:
            if file.tell() > arguments.bytes - RESERVE:
                break
            content, entry = shrunk(path), tarfile.TarInfo(path.name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        print(f"Packed {len(archive.getnames()):,} of {len(faces):,} faces.")


if __name__ == "__main__":
    main()
