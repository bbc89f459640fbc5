import pytest

from kvreplay.errors import DataError, UsageError
from kvreplay.report.charts.roofline import sheet_plot
from kvreplay.report.charts.theme import to_svg
from kvreplay.roofline.gemm import gemm

HEADER = "kernel,m,n,k,latency_us\n"


@pytest.fixture
def measured(tmp_path):
    def ask(text, encoding="utf-8", **options):
        (tmp_path / "times.csv").write_bytes(text.encode(encoding))
        return gemm(measured=tmp_path / "times.csv", **options)

    return ask


def users(sheet):
    return [row for row in sheet.to_dict()["gemm"] if row["status"] != "roof"]


def test_the_default_sweeps_two_shapes():
    points = gemm().tables["gemm"].select("n", "k", "m").rows()
    shapes = ((512, 2048), (4096, 16384))
    assert points == [(n, k, m) for n, k in shapes for m in (256, 512, 1024, 2048, 4096)]


def test_a_gated_nvfp4_gemm_on_b200_worked_by_hand():
    m, n, k = 512, 4096, 16384
    sheet = gemm(gpu="b200", dtype="fp4", gated=True, shape=f"mlp={m}x{n}x{k}")
    fused, unfused = sheet.to_dict()["gemm"]
    x, weight, out = m * k * 9 / 16, n * k * 9 / 16, m * n * 2
    assert fused["shape"] == "mlp"
    assert fused["flops"] == unfused["flops"] == 4 * m * n * k
    assert fused["bytes"] == x + 2 * weight + out
    assert unfused["bytes"] == 2 * (x + weight + out) + 3 * out
    assert fused["tflops_per_s"] == pytest.approx(9000)
    assert unfused["seconds"] == pytest.approx(4 * m * n * k / 9e15 + 3 * out / 8e12)


def test_a_type_that_the_gpu_cannot_multiply_saves_only_weight_bytes():
    sheet = gemm(gpu="h100", dtype="nvfp4", shape="1x64x32")
    assert sheet.roof.flops_per_s == 989e12
    assert sheet.tables["gemm"]["bytes"].item() == 32 * 2 + 64 * 32 * 9 / 16 + 64 * 2
    assert "does not multiply nvfp4" in str(sheet.warnings[0])


def test_the_settings_give_the_same_answer_again(measured):
    from_file = measured(HEADER + "a,1,8,8,5\na,2,9,9,5\n")
    for sheet in (gemm(), gemm(shape="up=8x16,down=3x16x8"), from_file):
        assert gemm(**sheet.settings).to_dict() == sheet.to_dict()


def test_a_timing_gets_its_speed_and_its_share_of_the_roof(measured):
    (row,) = users(measured(HEADER + "a,4096,4096,4096,2000\n"))
    assert row["tflops_per_s"] == pytest.approx(2 * 4096**3 / 2e-3 / 1e12)
    assert row["roof_share"] == pytest.approx(row["tflops_per_s"] / 148)


@pytest.mark.parametrize("time", ["", "N/A", "nan", "inf", "0", "-1", "FAILED", "OOM", "error: x"])
def test_a_failed_or_missing_point_is_never_a_number(measured, time):
    rows = users(measured(HEADER + f"a,1,8,8,5\na,2,8,8,{time}\nb,2,8,8,5\n"))
    statuses = {(row["kernel"], row["m"]): row["status"] for row in rows}
    assert statuses == {("a", 1): "ok", ("a", 2): "failed", ("b", 1): "missing", ("b", 2): "ok"}
    for row in rows:
        figures = {row["seconds"], row["tflops_per_s"], row["roof_share"]}
        assert figures == {None} if row["status"] != "ok" else None not in figures


def test_a_bad_status_overrules_a_time(measured):
    rows = users(measured("m,n,k,time_ms,status\n1,8,8,5,wrong\n2,8,8,5,OK\n"))
    assert [row["seconds"] for row in rows] == [None, 0.005]


def test_absent_points_show_as_not_available_in_the_table_and_the_plot(measured, cli, tmp_path):
    sheet = measured(HEADER + "a,1,8,8,5\na,2,8,8,failed\na,4,8,8,5\n")
    assert to_svg(sheet_plot(sheet)).count(">N/A<") == 1
    out = cli("roofline", "gemm", "--measured", tmp_path / "times.csv").out
    assert [line.split()[-3:] for line in out.splitlines() if "N/A" in line] == [
        ["failed", "N/A", "N/A"]
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (HEADER + "a,1,8,16,5", "utf-8-sig"),
        (HEADER + "a,1,8,16,5\n", "utf-16"),
        ("\r\nK;N;M;Kernel;Time_ms;notes\r\n\r\n16;8;1.0;a;0.005;x\r\n", "utf-8"),
        ('kernel, m, n, k, seconds\n"a", 1, 8, 16, 5e-6\n', "utf-8"),
        ("kernel\tm\tn\tk\tlatency_us\na\t1\t8\t16\t5\n", "utf-8"),
    ],
)
def test_files_as_people_save_them_read_alike(measured, text, encoding):
    (row,) = users(measured(text, encoding))
    assert (row["kernel"], row["m"], row["n"], row["k"]) == ("a", 1, 8, 16)
    assert row["seconds"] == pytest.approx(5e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no timings"),
        ("m,n,k,time\n1,1,1,1\n", "expected the columns"),
        ("m,n,k,time_us,time_ms\n1,1,1,1,1\n", "expected the columns"),
        (HEADER + "a,1,8,8\n", r"csv, line 2: found 4 fields; the header has 5"),
        (HEADER + "\na,1.5,8,8,1\n", r"csv, line 3: m is '1.5'; expected a whole number"),
        (HEADER + "a,1,8,8,12us\n", r"csv, line 2: .*'12us'"),
        ("gpu,m,n,k,seconds\nH200,1,8,8,1\n", "no row is for --gpu h20 .*H200"),
        ("name,m,n,k,seconds\nup,1,8,8,1\nup,1,8,9,1\n", "'up' is given to both"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(measured, text, message):
    with pytest.raises(DataError, match=message):
        measured(text)


def test_rows_that_are_left_out_merged_or_impossible_are_told(measured):
    text = (
        "gpu,dtype,m,n,k,latency_us\n"
        "NVIDIA H20,bf16,1,8,8,1\nh20,bf16,1,8,8,2\nh20,bfloat16,1,8,8,9\n"
        "h20,fp8,1,8,8,1\nH200,bf16,1,8,8,1\nh20,bf16,1,9,9,1\nh20,bf16,2,8,8,1e-6\n"
    )
    sheet = measured(text, shape="8x8")
    assert users(sheet)[0]["seconds"] == pytest.approx(2e-6)
    expected = ("other GPUs or types: 2", "--shape and --m: 1", "several rows: 1", "the roof: 1")
    for part, warning in zip(expected, map(str, sheet.warnings), strict=True):
        assert part in warning


def test_no_published_nvfp4_timing_on_b200_beats_the_roof(shared):
    path = shared / "measurements" / "kernels" / "gemm.csv"
    shares = [row["roof_share"] for row in users(gemm(gpu="b200", dtype="nvfp4", measured=path))]
    assert len(shares) == 300
    assert 0.5 < max(shares) <= 1


@pytest.mark.parametrize("shape", ["512", "0x4", "1x2x3x4", "a=1x2,a=3x4", "axb"])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(UsageError, match="--shape"):
        gemm(shape=shape)
