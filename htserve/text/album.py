"""A conversation's images, on their way from its messages into its prompt."""

import hashlib
import re
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from htserve.errors import UserError
from htserve.messages import Image, ImageSpan
from htserve.text.attachments import MARK, Attachment, detach, note
from htserve.text.conversation import Conversation
from htserve.text.framing import Framing
from htserve.text.images import Picture, frame, open_image
from htserve.text.tokenizer import PromptTooLong

MAX_IMAGES = 256
MAX_REQUEST_PIXELS = 1 << 30  # that one request may have decoded
CACHE_BYTES = 256 << 20
# Templates that open a turn with "User: " leave the space out before an image.
NUMBERED = re.compile(rf"(?:(?<=:) )?{MARK}(\d+){MARK}")

_decoding = threading.Lock()  # a small file may hold hundreds of megabytes of pixels


@dataclass
class Album:
    """The pictures that a conversation's texts name by number."""

    pad: str = ""
    pictures: list[Picture] = field(default_factory=list)
    n_decoded_pixels: int = 0

    def marked_up(self, text: str) -> str:
        return NUMBERED.sub(lambda found: self.pictures[int(found[1])].markup, text) if self.pictures else text

    def placed(self, text: str, tokens: list[int], markers: Mapping[str, int]) -> list[Image]:
        """`tokens` are those of `marked_up(text)`, where only a picture has pads."""
        images, start = [], 0
        for number in NUMBERED.findall(text) if self.pictures else ():
            for n_rows, n_columns, pixels, key in self.pictures[int(number)].pieces:
                images.append(Image(ImageSpan(tokens.index(markers[self.pad], start), n_rows, n_columns), key, pixels))
                start = images[-1].span.stop
        return images


class AlbumMaker:
    """Clients send every image again with every turn, so the latest are kept decoded. Safe to share between threads."""

    def __init__(self, framing: Framing | None) -> None:
        """None for a model that reads no images."""
        self._framing = framing
        self._kept: OrderedDict[bytes, Picture] = OrderedDict()

    def take(self, conversation: Conversation, limit: int) -> tuple[Conversation, Album]:
        """Blocks. An image that cannot be read becomes a note, unless a person has just attached it."""
        parts = [detach(message.text) for message in conversation.messages]
        n_images = sum(len(attachments) for _, attachments in parts)
        if self._framing and n_images > MAX_IMAGES:
            raise UserError(f"The conversation has {n_images} images, and the limit is {MAX_IMAGES}. Start a new one.")
        album, messages = Album(self._framing.pad if self._framing else ""), list(conversation.messages)
        for index, (texts, attachments) in enumerate(parts):
            is_new = index == len(messages) - 1 and messages[index].role == "user"
            is_strict = is_new and bool(self._framing or not conversation.tools)
            marks = []
            for attachment in attachments:
                marks.append(self._add(album, attachment, is_strict))
                if album.n_decoded_pixels > MAX_REQUEST_PIXELS:
                    raise UserError(f"The images have over {MAX_REQUEST_PIXELS:,} pixels in all. Send smaller ones.")
                if (n_tokens := sum(picture.n_tokens for picture in album.pictures)) > limit:
                    raise PromptTooLong(n_tokens * n_images // len(album.pictures), limit)
            if marks:
                messages[index] = replace(messages[index], text=_joined(texts, marks))
        return replace(conversation, messages=tuple(messages)), album

    def _add(self, album: Album, attachment: Attachment, is_strict: bool) -> str:
        """Returns what stands for it in the text."""
        if not self._framing:
            if is_strict:
                raise UserError("This model reads text only. Remove the images, or serve a model with its mmproj file.")
            return note(attachment.kind)
        try:
            album.pictures.append(self._picture(album, attachment.source, self._framing))
        except UserError as error:
            if is_strict:
                raise UserError(f"An image cannot be read: {error}.") from None
            return note(attachment.kind, str(error))
        return f"{MARK}{len(album.pictures) - 1}{MARK}"

    def _picture(self, album: Album, source: str, framing: Framing) -> Picture:
        digest = hashlib.sha256(source.encode()).digest()
        with _decoding:
            if not (picture := self._kept.pop(digest, None)):
                image = open_image(source)
                album.n_decoded_pixels += image.width * image.height
                picture = frame(image, framing)
            self._kept[digest] = picture
            while sum(len(piece.pixels) for kept in self._kept.values() for piece in kept.pieces) > CACHE_BYTES:
                self._kept.popitem(last=False)
        return picture


def _joined(texts: Sequence[str], marks: Sequence[str]) -> str:
    """A line break stands between any two parts of a message, but models were trained with none beside an image."""
    joined = texts[0]
    for mark, text in zip(marks, texts[1:], strict=True):
        is_shown = mark.startswith(MARK)
        joined = joined.removesuffix("\n") + mark + text.removeprefix("\n") if is_shown else joined + mark + text
    return joined
