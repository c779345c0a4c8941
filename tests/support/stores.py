"""Fills, lists and copies folders on any store."""

from tfx_balance.artifact import files


def fill(folder, names):
    for name in names:
        files.write(f"{folder}/{name}", name.encode())


def listed(folder, recursive=False):
    return [entry.name + "/" * entry.is_folder for entry in files.entries(folder, recursive)]


def contents_of(root):
    names = [entry.name for entry in files.entries(root, True) if not entry.is_folder]
    return dict(zip(names, files.in_threads(files.read, (f"{root}/{name}" for name in names)), strict=True))


def copy_tree(source, root):
    for name, data in contents_of(source).items():
        files.write(f"{root}/{name}", data)
    return root
