"""`foveal predict` for one video. Frames go to the disk as they come, so memory does not grow with its length."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from foveal.base.files import as_json
from foveal.base.video import Frame, Video
from foveal.labels.labels import Labels
from foveal.predict.frame_files import FrameFile
from foveal.predict.output_folder import Input, OutputFolder
from foveal.predict.writers import Writer
from foveal.report.reporter import Reporter


def write_video(
    input: Input,
    predicted: Callable[[Video], Iterator[tuple[Frame, Labels]]],
    writer: Writer,
    files: Mapping[str, FrameFile],
    folder: OutputFolder,
    reporter: Reporter,
) -> None:
    """Add a video's rows and `files` to the folder. If it is stopped or fails, those of the frames so far are added."""
    assert input.video
    scratch = {pattern: folder.scratch() for pattern in files}
    rows = folder.scratch()
    failure: BaseException | None = None
    has_frames = False
    with contextlib.ExitStack() as stack:
        video = stack.enter_context(Video(input.video, reporter.warn))
        adders = [stack.enter_context(opened(scratch[pattern], video)) for pattern, opened in files.items()]
        lines = stack.enter_context(rows.open("w", encoding="ascii"))
        advance = stack.enter_context(reporter.activity(f"frames of {input.video.name}", video.length))
        if video.is_live:
            reporter.note(f"Reading {input.video.name}. Stop with Ctrl-C.")
        try:
            for frame, labels in predicted(video):
                row, _ = writer.outputs(input, labels, folder)
                for add in adders:
                    add(frame, labels)
                print(as_json(row | {"frame": frame.number, "seconds": frame.seconds}, ascii_only=True), file=lines)
                has_frames = True
                advance(1)
                folder.stop_if_asked()
        except BaseException as error:  # it is raised again below, once the files are closed and kept
            failure = error
    if has_frames:
        folder.add_frames(input, rows, scratch, is_whole=not (failure or video.faults))
    if failure:
        raise failure
