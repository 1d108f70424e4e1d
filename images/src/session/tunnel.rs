//! Connections from the host to Unix sockets in the guest, its init's among them.
//!
//! A tunnel is a stream in each direction. The guest's first byte is the errno of its `connect`.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::frame::{Frame, Message, StreamId};
use super::link::{Link, Reader, Writer, pump};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The host's side: sends the `request` that has the guest connect.
pub(super) fn open(
    link: &Arc<Link>,
    request: impl FnOnce(StreamId) -> Message,
) -> io::Result<UnixStream> {
    let stream = link.new_tunnel();
    let (mut reader, writer) = (link.reader(stream), link.writer(stream));
    link.send(&Frame::Message(request(stream)))?;
    if !reader.poll(CONNECT_TIMEOUT) {
        return Err(io::ErrorKind::TimedOut.into());
    }
    let mut errno = [0];
    reader.read_exact(&mut errno)?;
    if let [errno @ 1..=u8::MAX] = errno {
        return Err(io::Error::from_raw_os_error(errno.into()));
    }
    let (ours, callers) = UnixStream::pair()?;
    thread::spawn(move || relay(&ours, reader, writer));
    Ok(callers)
}

/// The guest's side: answers such a request.
pub(crate) fn serve(
    link: &Arc<Link>,
    stream: StreamId,
    connect: impl FnOnce() -> io::Result<UnixStream> + Send + 'static,
) {
    let (reader, mut writer) = (link.reader(stream), link.writer(stream));
    thread::spawn(move || match connect() {
        Ok(socket) => (writer.write_all(&[0])).map(|()| relay(&socket, reader, writer)),
        Err(error) => writer.write_all(&[error.raw_os_error().unwrap_or(libc::EINVAL) as u8]),
    });
}

/// Copies both ways, passing on the end of each direction separately.
fn relay(socket: &UnixStream, reader: Reader, writer: Writer) {
    thread::scope(|scope| {
        scope.spawn(|| {
            let _ = pump(reader, socket);
            let _ = socket.shutdown(Shutdown::Write);
        });
        let _ = pump(socket, writer);
        let _ = socket.shutdown(Shutdown::Read);
    });
}

/// Joins two sockets until `server` has said all, or `client` can take no more.
pub fn splice(client: &UnixStream, server: &UnixStream) {
    thread::scope(|scope| {
        scope.spawn(|| {
            let _ = pump(client, server);
            let _ = server.shutdown(Shutdown::Write);
        });
        let _ = pump(server, client);
        for socket in [client, server] {
            let _ = socket.shutdown(Shutdown::Both);
        }
    });
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;
    use crate::session::link::tests::attach;

    #[test]
    fn a_tunnel_carries_bytes_half_closes_and_errors() {
        let (host, guest) = UnixStream::pair().unwrap();
        let host = attach(host).0;
        thread::spawn(move || {
            let link = Link::new(guest.try_clone().unwrap());
            link.receive(guest, |message| {
                if let Message::Connect { stream, path } = message {
                    serve(&link, stream, || UnixStream::connect(path));
                }
            })
        });
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let request = |stream| Message::Connect {
            stream,
            path: path.clone(),
        };
        let missing = open(&host, request).unwrap_err();
        assert_eq!(missing.kind(), io::ErrorKind::NotFound);

        let listener = UnixListener::bind(&path).unwrap();
        let mut client = open(&host, request).unwrap();
        client.write_all(b"question").unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        let (mut server, _) = listener.accept().unwrap();
        assert_eq!(io::read_to_string(&server).unwrap(), "question");
        server.write_all(b"answer").unwrap();
        drop(server);
        assert_eq!(io::read_to_string(client).unwrap(), "answer");
    }
}
