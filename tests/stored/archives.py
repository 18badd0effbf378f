import tarfile

# Where the archives' settings say that their data lies.
WRITTEN_IN = b"/tmp/stored"


def unpack(path, folder):
    with tarfile.open(path) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            content = archive.extractfile(member).read()
            if member.name.endswith((".json", ".toml")):
                content = content.replace(WRITTEN_IN, folder.as_posix().encode())
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(content)
    return folder
