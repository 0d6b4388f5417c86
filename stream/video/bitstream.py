"""Integrity checks on H.264 and H.265 packets, for damage that FFmpeg does not report."""

import av
import numpy as np

from ..frame import MAX_PIXELS
from .planes import get_plane_view

START_CODE = b"\0\0\1"
HEVC_MAX_SLICE_TYPE = 31
HEVC_MAX_PARAMETER_SET_TYPE = 34
PROBE_BYTE_COUNT = 256  # appended to or removed from a slice; more than any encoder's padding
H264_SPS_TYPE = 7
H264_NON_IDR_SLICE_TYPE = 1
H264_IDR_SLICE_TYPE = 5
MAX_HEADER_BYTES = 1024
H264_PROFILES_WITHOUT_CHROMA_FORMAT = (66, 77, 88)


def get_length_size(codec_name: str, extradata: bytes) -> int:
    """The size in bytes of a NAL unit's length prefix, or 0 for Annex B start codes."""
    offset = 21 if codec_name == "hevc" else 4
    return (extradata[offset] & 3) + 1 if len(extradata) > offset and extradata[0] == 1 else 0


def split_nal_units(data: bytes, length_size: int) -> list[bytes]:
    """The NAL units of `data`, without trailing zero bytes. Empty units are omitted."""
    units, offset = [] if length_size else data.split(START_CODE)[1:], 0
    while length_size and offset < len(data):
        start = offset + length_size
        offset = start + int.from_bytes(data[offset:start])
        units.append(data[start:offset])
    return [stripped for unit in units if len(stripped := unit.rstrip(b"\0")) > 2]


def is_hevc_keyframe_damaged(packet: av.Packet, extradata: bytes) -> bool:
    """Test whether the keyframe's slice data ends where its decoding ends.

    FFmpeg decodes past the end of a truncated slice and reports nothing. The image of an intact
    keyframe covers every pixel, is independent of bytes appended to its slices, and depends on
    the last bytes of its last slice. Costs up to three decodes.
    """
    length_size = get_length_size("hevc", extradata)
    base_layer = [
        unit
        for unit in split_nal_units(bytes(packet), length_size)
        if unit[0] >> 1 <= HEVC_MAX_PARAMETER_SET_TYPE and not (unit[0] & 1 or unit[1] >> 3)
    ]
    parameter_sets = [unit for unit in base_layer if unit[0] >> 1 > HEVC_MAX_SLICE_TYPE]
    slices = [unit for unit in base_layer if unit[0] >> 1 <= HEVC_MAX_SLICE_TYPE]

    def decode_slices(units: list[bytes]) -> list[np.ndarray]:
        data = b"".join(
            (len(unit).to_bytes(length_size) if length_size else START_CODE) + unit
            for unit in parameter_sets + units
        )
        return _decode_hevc_keyframe(data, extradata)

    def is_image_unchanged(units: list[bytes]) -> bool:
        modified = decode_slices(units)
        return bool(modified) and all(map(np.array_equal, modified, planes, strict=False))

    # A keyframe that cannot be tested counts as intact. Short length prefixes could overflow.
    if length_size in (1, 2) or not slices or not (planes := decode_slices(slices)):
        return False
    if len(planes) == 3 and not (planes[1] | planes[2]).all():
        return True
    if not is_image_unchanged([unit + b"\x5a" * PROBE_BYTE_COUNT for unit in slices]):
        return True
    last_slice = slices[-1].rstrip(b"\0\3")  # without cabac_zero_words
    return len(last_slice) > 2 * PROBE_BYTE_COUNT and is_image_unchanged(
        [*slices[:-1], last_slice[:-PROBE_BYTE_COUNT]]
    )


def _decode_hevc_keyframe(data: bytes, extradata: bytes) -> list[np.ndarray]:
    """Y, U and V planes from a new decoder, whose undecoded samples are 0; [] on an error.

    Gives only the first plane of a format that is not YUV, where 0 is a valid sample.
    """
    decoder = av.CodecContext.create("hevc", "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.extradata, decoder.thread_count = extradata, 1
    decoder.options = {"skip_loop_filter": "all", "max_pixels": str(MAX_PIXELS)}
    try:
        frame, *_ = decoder.decode(av.Packet(data)) + decoder.decode(None)
    except av.FFmpegError, ValueError:
        return []
    dtype = np.uint16 if frame.format.components[0].bits > 8 else np.uint8
    planes = frame.planes[: 3 if frame.format.name.startswith("yuv") else 1]
    return [get_plane_view(plane)[0].view(dtype)[:, : plane.width] for plane in planes]


class BitReader:
    """Reads the fields at the start of an H.264 NAL unit. Raises ValueError past its end."""

    def __init__(self, unit: bytes) -> None:
        payload = unit[1:MAX_HEADER_BYTES].replace(b"\0\0\3", b"\0\0")
        self._bits = f"{int.from_bytes(payload):0{8 * len(payload)}b}"
        self._offset = 0

    def read_bits(self, count: int) -> int:
        self._offset += count
        return int(self._bits[self._offset - count : self._offset], 2)

    def read_exp_golomb(self) -> int:
        zero_count = self._bits.index("1", self._offset) - self._offset
        return self.read_bits(2 * zero_count + 1) - 1


def has_h264_frame_number_gap(
    previous: av.Packet, packet: av.Packet, keyframe: av.Packet, extradata: bytes
) -> bool:
    """Test whether `frame_num` shows a lost reference frame between two consecutive packets.

    The sequence parameter set (SPS) is taken from the latest `keyframe`, or from `extradata`.
    """
    length_size = get_length_size("h264", extradata)

    def find_unit(units: list[bytes], *unit_types: int) -> bytes:
        return next((unit for unit in units if unit[0] & 31 in unit_types), b"")

    previous_units, units, keyframe_units = (
        split_nal_units(bytes(data), length_size) for data in (previous, packet, keyframe)
    )
    # In avcC, the first SPS follows a header of 8 bytes.
    header_units = [extradata[8:]] if length_size else split_nal_units(extradata, 0)
    previous_slice = find_unit(previous_units, H264_NON_IDR_SLICE_TYPE, H264_IDR_SLICE_TYPE)
    try:
        bit_count = _read_frame_number_size(find_unit(keyframe_units + header_units, H264_SPS_TYPE))
        previous_number = _read_frame_number(previous_slice, bit_count)
        current_number = _read_frame_number(find_unit(units, H264_NON_IDR_SLICE_TYPE), bit_count)
    except ValueError, IndexError:  # an IDR frame, or a header that cannot be parsed
        return False
    is_reference = bool(previous_slice[0] >> 5)
    return (current_number - previous_number) % (1 << bit_count) > is_reference


def _read_frame_number_size(sps: bytes) -> int:
    """log2_max_frame_num, as in H.264 section 7.3.2.1.1."""
    reader = BitReader(sps)
    profile = reader.read_bits(24) >> 16
    reader.read_exp_golomb()  # seq_parameter_set_id
    if profile not in H264_PROFILES_WITHOUT_CHROMA_FORMAT:
        is_444 = reader.read_exp_golomb() == 3
        if is_444 and reader.read_bits(1):
            raise ValueError("separate_colour_plane_flag is not supported")
        reader.read_exp_golomb()  # bit_depth_luma_minus8
        reader.read_exp_golomb()  # bit_depth_chroma_minus8
        has_scaling_matrix = reader.read_bits(2) & 1
        for list_index in range((12 if is_444 else 8) * has_scaling_matrix):
            if reader.read_bits(1):
                _skip_scaling_list(reader, 16 if list_index < 6 else 64)
    return min(reader.read_exp_golomb(), 12) + 4


def _skip_scaling_list(reader: BitReader, size: int) -> None:
    scale = 8
    for _ in range(size):
        code = reader.read_exp_golomb()
        scale = (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256
        if not scale:
            return


def _read_frame_number(slice_unit: bytes, bit_count: int) -> int:
    reader = BitReader(slice_unit)
    for _ in range(3):  # first_mb_in_slice, slice_type, pic_parameter_set_id
        reader.read_exp_golomb()
    return reader.read_bits(bit_count)
