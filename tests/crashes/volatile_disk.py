"""What a power cut may leave of a series of calls, by no more than POSIX promises.

A file's content lasts once the file is synced, and a name once its folder is synced. Until then,
each change of a name may last or not, whatever became of the others. A rename is one change.
"""

from dataclasses import dataclass, field


@dataclass(eq=False)
class _File:
    content: bytes = b""
    synced: bytes = b""


@dataclass(eq=False)
class _Folder:
    names: dict = field(default_factory=dict)
    synced: dict = field(default_factory=dict)


class VolatileDisk:
    """Follows the calls below `base`, which is empty and synced at the start."""

    def __init__(self, base):
        self._base, self._top = base, _Folder()
        # Each is a folder and what its names now stand for, where None is nothing.
        self._unsynced = []

    def follow(self, call):
        """Call this after `call` has succeeded."""
        if call.name in ("create", "make_folder"):
            self._change(
                call.path, {call.path.name: _Folder() if call.name == "make_folder" else _File()}
            )
        elif call.name == "delete":
            self._change(call.path, {call.path.name: None})
        elif call.name == "rename":
            assert call.path.parent == call.target.parent
            self._change(call.path, {call.path.name: None, call.target.name: self._find(call.path)})
        elif call.name == "write":
            self._find(call.path).content = call.path.read_bytes()
        elif call.name == "sync":
            node = self._find(call.path)
            node.synced = node.content if isinstance(node, _File) else dict(node.names)
            self._unsynced = [change for change in self._unsynced if change[0] is not node]

    def now(self):
        return dict(self._walk(self._top, self._unsynced, keeps_data=True))

    def after_power_cut(self):
        """Yield outcomes, each with the bytes of the files, and None for folders, by path."""
        changes = self._unsynced
        survivors = [changes]
        for at, change in enumerate(changes):
            survivors += [changes[:at], changes[at:], [change], changes[:at] + changes[at + 1 :]]
        for surviving in survivors:
            for keeps_data in (False, True):
                yield dict(self._walk(self._top, surviving, keeps_data))

    def _find(self, path):
        node = self._top
        for name in path.relative_to(self._base).parts:
            node = node.names[name]
        return node

    def _change(self, path, names):
        folder = self._find(path.parent)
        folder.names.update(names)
        self._unsynced.append((folder, names))

    def _walk(self, folder, surviving, keeps_data, prefix=""):
        names = dict(folder.synced)
        for changed, change in surviving:
            if changed is folder:
                names.update(change)
        for name, node in names.items():
            if isinstance(node, _File):
                yield prefix + name, node.content if keeps_data else node.synced
            elif node:
                yield prefix + name, None
                yield from self._walk(node, surviving, keeps_data, f"{prefix}{name}/")
