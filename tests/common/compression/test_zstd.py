import pytest

from fedtier.common.errors import MalformedError
from fedtier.common.protocol.messages import squeeze, unsqueeze


@pytest.mark.parametrize("data", [b"", b"ab" * 500])
def test_only_one_whole_frame_within_the_limit_is_unpacked(data):
    packed = squeeze(data)
    assert unsqueeze(packed, len(data)) == data
    for wrong, limit in ((packed, len(data) - 1), (packed[:-1], 1000), (packed * 2, 1000), (b"", 1000)):
        with pytest.raises(MalformedError):
            unsqueeze(wrong, limit)
