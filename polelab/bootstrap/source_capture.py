"""Capture the script and the user's modules as Python reads them, so that a later edit cannot enter a run's record."""

import linecache
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, ModuleType

from polelab.user_code import is_user_file


def _seed_linecache(file: str, source: bytes) -> None:
    """Make tracebacks and `inspect.getsource` show `source` for `file`, even after the file has changed."""
    lines = [f"{line}\n" for line in decode_source(source).split("\n")]
    linecache.cache[file] = len(source), None, lines, file  # an entry without a modification time never expires


class _RecordingLoader(SourceFileLoader):
    """Compiles a module's source, never its cached bytecode, and passes that source to `record_source`."""

    def __init__(self, name: str, path: str, record_source: Callable[[str, bytes], None]) -> None:
        super().__init__(name, path)
        self._record_source = record_source

    def get_code(self, fullname: str | None) -> CodeType:
        source = self.get_data(self.path)
        code = compile(source, self.path, "exec", dont_inherit=True)
        self._record_source(self.path, source)
        return code


class SourceRecorder:
    """A `sys.meta_path` finder that records the source of each user module in the lab or beside the script.

    Attributes:
        scripts: The source of each script that called `prepare`, by its resolved path.
        modules: The source of each imported module, by its path from the lab's root.
    """

    def __init__(self) -> None:
        self.scripts: dict[Path, bytes] = {}
        self.modules: dict[str, bytes] = {}
        self._root_directories: tuple[Path, ...] = ()

    def start_recording(self, lab_root: Path, script_file: str) -> None:
        """Record `script_file`, the user modules that are already imported, and those that are imported later."""
        script_path = Path(script_file).resolve()
        self._root_directories = lab_root.resolve(), script_path.parent
        self.scripts[script_path] = script_path.read_bytes()
        _seed_linecache(script_file, self.scripts[script_path])
        if self in sys.meta_path:  # a notebook runs a script again, and keeps its modules
            return
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        for name, module in list(sys.modules.items()):
            spec = vars(module).get("__spec__") if type(module) is ModuleType and name != "__main__" else None
            if spec and self._is_user_spec(spec):
                self._record_module(spec.origin, Path(spec.origin).read_bytes())

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Return the spec of the user module `name`, or None to leave the import to Python's own finder."""
        if path and not any(is_user_file(name.partition(".")[0], directory) for directory in path):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or not self._is_user_spec(spec):
            return None
        spec.loader = _RecordingLoader(name, str(spec.origin), self._record_module)
        return spec

    def _is_user_spec(self, spec: ModuleSpec) -> bool:
        if type(spec.loader) is not SourceFileLoader:
            return False
        file = str(spec.origin)
        return is_user_file(spec.name.partition(".")[0], file) and bool(self._get_relative_path(file))

    def _get_relative_path(self, file: str) -> str:
        """Return the path of `file` from the lab's root or the script's directory, or "" if it is under neither."""
        path = Path(file).parent.resolve() / Path(file).name
        root_directory = next(filter(path.is_relative_to, self._root_directories), None)
        return path.relative_to(root_directory).as_posix() if root_directory else ""

    def _record_module(self, file: str, source: bytes) -> None:
        self.modules[self._get_relative_path(file)] = source
        _seed_linecache(file, source)


recorder = SourceRecorder()
