import errno
import io
import os
import random
import shutil
import ssl
import subprocess
import tarfile
import time
from email.utils import formatdate

import pytest
from corpus_samples import COMMIT, compute_sha256, create_zip, serve_mock_site, write_file
from pydantic import ValidationError

from bertc.errors import UserError
from bertc.settings import Source
from bertc.sources import archives, packages
from bertc.sources.cache import fetch_source_files
from bertc.sources.pins import CHECKSUMS, GITHUB

BODY = random.Random(0).randbytes(300_000)


@pytest.fixture
def site(tmp_path):
    with serve_mock_site(tmp_path) as site:
        site.files["/text.txt"] = BODY
        yield site


def make_text_source(site, **overrides):
    return Source(**{"url": f"{site.url}/text.txt", "sha256": compute_sha256(BODY)} | overrides)


def read_contents(source):
    return [path.read_bytes() for path in fetch_source_files(source)]


def create_tar(members, links=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, target in links:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def test_cached_file_needs_no_network(site):
    assert (
        read_contents(make_text_source(site))
        == read_contents(make_text_source(site, name="another config"))
        == [BODY]
    )
    assert len(site.requests) == 1


def test_interrupted_download_resumes_while_it_progresses(site):
    site.faults = [503, "cut", "cut", "cut", "cut"]
    assert read_contents(make_text_source(site)) == [BODY]
    starts = [int(headers["Range"][6:-1]) for _, headers in site.requests if headers["Range"]]
    assert len(starts) == 4 and starts == sorted(set(starts))


@pytest.mark.parametrize("ranges", [True, False])
def test_next_run_resumes_a_failed_download(site, ranges):
    site.faults, site.ranges = ["cut", 503, 503], ranges
    with pytest.raises(UserError, match=r"HTTP 503.*The partial download is kept"):
        fetch_source_files(make_text_source(site))
    assert read_contents(make_text_source(site)) == [BODY]
    assert site.requests[-1][1]["Range"]


def test_checksum_mismatch_is_reported_and_not_cached(site):
    for _ in range(2):
        with pytest.raises(UserError, match=f"has sha256 {compute_sha256(BODY)}"):
            fetch_source_files(make_text_source(site, sha256="0" * 64))


def test_missing_file_is_not_retried_and_its_error_omits_credentials(site):
    url = site.url.replace("//", "//me:secret@") + "/gone.txt?token=secret"
    with pytest.raises(UserError, match=r"gone\.txt \(HTTP 404\)") as error:
        fetch_source_files(make_text_source(site, url=url))
    assert "secret" not in str(error.value) and len(site.requests) == 1


def test_github_files_come_from_the_mirror(site):
    site.files[f"/github/owner/repo/{COMMIT}/a.txt"] = b"mirrored"
    assert read_contents(Source(url=f"https://raw.githubusercontent.com/owner/repo/{COMMIT}/a.txt")) == [
        b"mirrored"
    ]


@pytest.mark.parametrize("status", [429, 403, 503])
@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_respected(site, monkeypatch, status, as_date):
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    site.faults = [(status, {"Retry-After": formatdate(time.time() + 240, usegmt=True) if as_date else 240})]
    assert read_contents(make_text_source(site)) == [BODY]
    assert delays == [pytest.approx(240, abs=30)]


@pytest.mark.parametrize("faults", [[(429, {"Retry-After": 7200})], [(429, {"Retry-After": "soon"})] * 3])
def test_persistent_rate_limit_is_reported(site, faults):
    site.faults = list(faults)
    with pytest.raises(UserError, match=r"HTTP 429\)\. The server's rate limit"):
        fetch_source_files(make_text_source(site))
    assert len(site.requests) == len(faults)


@pytest.mark.parametrize("checksum", [None, compute_sha256(b"text")])
@pytest.mark.parametrize("page", [b"<!DOCTYPE html>\n<p>Busy", b"\xef\xbb\xbf\r\n<!-- 1 -->\n<HTML lang=zh>"])
def test_html_page_is_not_cached(site, page, checksum):
    site.files[f"/github/owner/repo/{COMMIT}/a.txt"], site.faults = b"text", [page]
    source = Source(url=f"{GITHUB}/owner/repo/{COMMIT}/a.txt", sha256=checksum)
    with pytest.raises(UserError, match=r"returned an HTML page.*BERTC_GITHUB_MIRROR"):
        fetch_source_files(source)
    assert read_contents(source) == [b"text"]


def test_requested_html_file_is_cached(site):
    site.files[f"/{COMMIT}/a.html"] = site.files["/a.txt"] = page = b"<html>"
    assert read_contents(Source(url=f"{site.url}/{COMMIT}/a.html")) == [page]
    assert read_contents(Source(url=f"{site.url}/a.txt", sha256=compute_sha256(page))) == [page]


def test_preset_file_is_verified_against_its_pin(site):
    url, checksum = next(iter(CHECKSUMS.items()))
    site.files[url.replace(GITHUB, "/github")] = b"changed on the way"
    with pytest.raises(UserError, match=f"not {checksum}"):
        fetch_source_files(Source(url=url))


def test_pinned_file_keeps_its_cache_path_of_release_0_2_0(site, tmp_path):
    url = next(iter(CHECKSUMS))
    directory = tmp_path / "cache" / "downloads" / compute_sha256(repr((url,)).encode())[:32]
    directory.mkdir(parents=True)
    write_file(directory / url.rpartition("/")[2], "kept")
    assert read_contents(Source(url=url)) == [b"kept"] and not site.requests


def test_short_commit_is_requested_in_full(site):
    site.files["/github/aopolin-lv/ECSpell/025bf43f1ea5d84a3f0163d1eb79c79e00ff0a74/a/b.txt"] = b"text"
    url = f"{GITHUB}/aopolin-lv/ECSpell/025bf43f/a/b.txt"
    assert read_contents(Source(url=url, sha256=compute_sha256(b"text"))) == [b"text"]


@pytest.fixture(params=["url", "hub", "archive"])
def cached_source(request, site, tmp_path):
    site.add_data_set("some/set", {"a.txt": BODY})
    return {
        "url": make_text_source(site),
        "hub": Source(hub="some/set", files="*"),
        "archive": Source(path=write_file(tmp_path / "a.zip", create_zip({"a.txt": BODY}))),
    }[request.param]


def make_failing_function(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES])
def test_read_only_cache_fails_only_on_a_cache_miss(cached_source, monkeypatch, code):
    # File modes don't apply to root.
    with monkeypatch.context() as patch:
        patch.setattr(os, "mkdir", make_failing_function(code))
        with pytest.raises(UserError, match=r"cache.*can't be written to.*Set BERTC_CACHE"):
            fetch_source_files(cached_source)
    fetch_source_files(cached_source)
    monkeypatch.setattr(os, "open", make_failing_function(code))
    assert read_contents(cached_source) == [BODY]


def test_cache_path_that_is_a_file_is_reported(cached_source, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(UserError, match="Set BERTC_CACHE"):
        fetch_source_files(cached_source)


def test_full_disk_is_reported_and_the_next_run_resumes(cached_source, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", make_failing_function(errno.ENOSPC))
        with pytest.raises(UserError, match=r"cache.*is full.*BERTC_CACHE"):
            fetch_source_files(cached_source)
    assert read_contents(cached_source) == [BODY]


@pytest.fixture
def package(site):
    wheel = create_zip({"a.txt": "text"})
    site.add_package("data", "data-1.0-py3-none-any.whl", wheel)
    return Source(package="data", version="1.0", sha256=compute_sha256(wheel), member="a.txt")


@pytest.mark.parametrize(
    "faults", [[403], [503] * 3, [b'<meta name="pypi:repository-version" content="9.0">']]
)
def test_failing_index_is_skipped(site, package, monkeypatch, faults):
    monkeypatch.setenv("PIP_INDEX_URL", f"{site.url}/broken")
    site.faults = list(faults)
    with pytest.raises(UserError, match=r"data 1\.0 was not found.*/broken"):
        fetch_source_files(package)
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{site.url}/simple")
    site.faults = list(faults)
    assert read_contents(package) == [b"text"]


@pytest.mark.parametrize("variable", ["UV_DEFAULT_INDEX", "UV_INDEX_URL"])
def test_uv_index_is_used(site, package, monkeypatch, variable):
    monkeypatch.setattr(packages, "PYPI_SIMPLE_ENDPOINT", f"{site.url}/usual")
    monkeypatch.delenv("PIP_INDEX_URL")
    monkeypatch.delenv("UV_DEFAULT_INDEX", raising=False)
    monkeypatch.setenv(variable, f"{site.url}/simple")
    assert read_contents(package) == [b"text"]


def test_pip_proxy_receives_every_request(site, package, tmp_path, monkeypatch):
    with serve_mock_site(tmp_path) as proxy, monkeypatch.context() as patch:
        proxy.files = site.files
        patch.setenv("PIP_INDEX_URL", f"{site.url}/simple")
        patch.setenv("PIP_PROXY", proxy.url)
        assert read_contents(package) == [b"text"]
    assert len(proxy.requests) == 2 and not site.requests


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
@pytest.mark.filterwarnings("ignore:Unverified HTTPS request")
@pytest.mark.parametrize("setting", ["PIP_CERT", "PIP_TRUSTED_HOST"])
def test_private_index_uses_pip_certificates(site, package, tmp_path, monkeypatch, setting):
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout - -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    pem = write_file(
        tmp_path / "a.pem", subprocess.run(command.split(), capture_output=True, check=True).stdout
    )
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem)
    context.load_cert_chain(pem)
    context.verify_mode = ssl.CERT_REQUIRED
    site.get_request = lambda: (context.wrap_socket(site.socket.accept()[0], server_side=True), ("", 0))
    monkeypatch.setenv("PIP_INDEX_URL", site.url.replace("http", "https") + "/simple")
    monkeypatch.setenv("PIP_CLIENT_CERT", pem)
    with pytest.raises(UserError, match="SSLError"):
        fetch_source_files(package)
    monkeypatch.setenv(setting, pem if setting == "PIP_CERT" else "example.org 127.0.0.1")
    assert read_contents(package) == [b"text"]


@pytest.mark.parametrize("digest", [True, False])
def test_package_index_is_read_from_pip_config(site, tmp_path, monkeypatch, digest):
    sdist = create_tar({"My_Data-1.0/setup.py": b"raise SystemExit", "My_Data-1.0/my/a.txt": b"text"})
    site.add_package("my-data", "My_Data-1.0.tar.gz", sdist, digest)
    monkeypatch.delenv("PIP_INDEX_URL")
    index = site.url.replace("//", "//me:password@")
    monkeypatch.setenv(
        "PIP_CONFIG_FILE", write_file(tmp_path / "pip.conf", f"[global]\nindex-url = {index}/simple\n")
    )
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{site.url}/other")
    assert read_contents(
        Source(package="My_Data", version="1.0", sha256=compute_sha256(sdist), member="my/*.txt")
    ) == [b"text"]
    assert site.requests[-1][1]["Authorization"].startswith("Basic")


def test_package_with_another_checksum_or_version_is_rejected(site):
    wheel = create_zip({"a.txt": "text"})
    site.add_package("data", "data-1.0-py3-none-any.whl", wheel)
    with pytest.raises(
        UserError, match=f"Set sha256 to one of: data-1.0-py3-none-any.whl: {compute_sha256(wheel)}"
    ):
        fetch_source_files(Source(package="data", version="1.0", sha256="0" * 64, member="a.txt"))
    with pytest.raises(UserError, match=r"data 2\.0 is not on"):
        fetch_source_files(
            Source(package="data", version="2.0", sha256=compute_sha256(wheel), member="a.txt")
        )


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_members_stay_inside_the_cache(site, tmp_path, name):
    members = {
        "../../../../out.txt": b"1",
        f"{tmp_path}/out.txt": b"2",
        "b/out.txt": b"3",
        "__MACOSX/x": b"4",
    }
    archive = create_zip(members) if name == "a.zip" else create_tar(members, [("b", str(tmp_path))])
    files = fetch_source_files(Source(path=write_file(tmp_path / name, archive)))
    assert sorted(path.read_bytes() for path in files) == [b"1", b"2", b"3"]
    assert sorted(tmp_path.rglob("out.txt")) == files
    assert all(path.resolve().is_relative_to(tmp_path / "cache") for path in files)


def test_invalid_archives_are_rejected(site, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "EXPANSION_ALLOWANCE_BYTES", 0)
    with pytest.raises(UserError, match="expands over"):
        fetch_source_files(
            Source(path=write_file(tmp_path / "a.zip", create_zip({"a.txt": "a" * 1_000_000})))
        )
    with pytest.raises(UserError, match=r"matches member: b\.txt\. It holds a\.txt"):
        fetch_source_files(
            Source(path=write_file(tmp_path / "b.zip", create_zip({"a.txt": "a"})), member="b.txt")
        )
    with pytest.raises(UserError, match="could not be unpacked"):
        fetch_source_files(Source(path=write_file(tmp_path / "c.zip", create_zip({"a.txt": "a"})[:-30])))


def test_url_with_braces_reads_several_7z_archives_in_order(site, tmp_path, monkeypatch):
    py7zr = pytest.importorskip("py7zr")
    names = ["a1", "a2", "b1", "b2"]
    for name in names:
        with py7zr.SevenZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr(name * 100_000, "articles/" + "文" * 100 + ".md")
            archive.writestr("skipped", "notes.txt")
        site.files[f"/{COMMIT}/{name}.7z"] = buffer.getvalue()
    source = Source(url=f"{site.url}/{COMMIT}/{{a,b}}{{1,2}}.7z", member="*.md")
    assert read_contents(source) == [name.encode() * 100_000 for name in names]
    with pytest.raises(UserError, match="could not be unpacked"):
        fetch_source_files(Source(path=write_file(tmp_path / "truncated.7z", buffer.getvalue()[:-30])))
    monkeypatch.setattr(archives, "EXPANSION_ALLOWANCE_BYTES", 0)
    with pytest.raises(UserError, match="expands to over"):
        fetch_source_files(Source(path=write_file(tmp_path / "large.7z", buffer.getvalue())))


def test_edited_archive_with_the_same_size_and_mtime_is_extracted_again(site, tmp_path):
    archive, sizes = tmp_path / "a.zip", set()
    for text in ("old", "new"):
        sizes.add(archive.write_bytes(create_zip({"a.txt": text})))
        os.utime(archive, ns=(0, 0))
        assert read_contents(Source(path=str(archive))) == [text.encode()]
    assert len(sizes) == 1


@pytest.fixture(params=["directory", "archive", "data set"])
def find_matches(request, site, tmp_path):
    """A function that returns the names that a glob matches. Each file's content is its name."""

    def find(pattern, names):
        files = {name: name.encode() for name in names}
        if request.param == "archive":
            source = Source(path=write_file(tmp_path / "a.zip", create_zip(files)), member=pattern)
        elif request.param == "data set":
            site.add_data_set("some/set", files)
            source = Source(hub="some/set", files=pattern)
        else:
            for name in names:
                (tmp_path / "texts" / name).parent.mkdir(parents=True, exist_ok=True)
                write_file(tmp_path / "texts" / name, name)
            source = Source(path=f"{tmp_path}/texts/{pattern}")
        return [content.decode() for content in read_contents(source)]

    return find


@pytest.mark.parametrize(
    ("pattern", "expected", "others"),
    [
        ("资料[12]/*.txt", ["资料[12]/a.txt"], ["资料1/a.txt", "资料[12]/a.csv"]),
        ("资料[12]/*.txt", ["资料1/a.txt", "资料2/a.txt"], ["资料3/a.txt"]),
        ("*/资料[12]/**", ["甲/资料[12]/乙/a.txt"], ["甲/资料1/a.txt"]),
        ("[完]*.txt", ["[完]a.txt"], ["完a.txt"]),
        ("**.txt", ["a.txt"], ["a.csv"]),
    ],
)
def test_brackets_are_literal_if_a_name_contains_them(find_matches, pattern, expected, others):
    assert find_matches(pattern, expected + others) == expected


@pytest.mark.parametrize("find_matches", ["directory", "archive"], indirect=True)
@pytest.mark.parametrize("pattern", ["**", "**/*"])
def test_system_files_are_skipped(find_matches, pattern):
    system_files = [
        "Thumbs.db",
        "乙/Desktop.ini",
        "~$合同.docx",
        "~WRL0001.tmp",
        "@eaDir/a.txt",
        "__MACOSX/a.txt",
    ]
    user_files = ["thumbs.txt", "~草稿.txt", "乙/a.txt"]
    assert find_matches(pattern, system_files + user_files) == user_files


def test_explicitly_named_system_file_is_read(tmp_path):
    (tmp_path / "lost+found").mkdir()
    for name in ("desktop.ini", "a.txt"):
        write_file(tmp_path / "lost+found" / name, name)
    assert read_contents(Source(path=f"{tmp_path}/lost+found")) == [b"a.txt"]
    assert read_contents(Source(path=f"{tmp_path}/lost+found/desktop.ini")) == [b"desktop.ini"]


def test_local_path_is_a_file_directory_or_glob(tmp_path):
    directory = tmp_path / "texts [1]"
    (directory / "sub").mkdir(parents=True)
    for name in ("b.txt", "a.md", "sub/c.txt", ".DS_Store"):
        write_file(directory / name, name)
    assert read_contents(Source(path=str(directory))) == [b"a.md", b"b.txt", b"sub/c.txt"]
    assert read_contents(Source(path=f"{tmp_path}/**/*.txt", max_files=1)) == [b"b.txt"]
    with pytest.raises(UserError, match="No file matches path"):
        fetch_source_files(Source(path=f"{tmp_path}/*.json"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "exactly one of"),
        ({"path": "a", "hub": "b"}, "exactly one of"),
        ({"url": "https://example.org/main/a.txt"}, "sha256, or a full commit id"),
        ({"url": "file:///a.txt", "sha256": "0" * 64}, "use path"),
        ({"path": "a", "sha256": "0" * 64}, "sha256 goes with"),
        ({"hub": "a/b"}, "needs files"),
        ({"package": "a", "version": "1", "member": "a"}, "needs sha256"),
        ({"path": "a", "encoding": "chinese-simplified"}, "not a known encoding"),
    ],
)
def test_invalid_source_is_rejected(fields, message):
    with pytest.raises(ValidationError, match=message):
        Source(**fields)
