//! `--net user`, against servers of the test's own.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::thread;

use tallyvm_tests::host::{self, wait_for};
use tallyvm_tests::root::Root;
use tallyvm_tests::{Guest, Vm};

/// Answers each HTTP request with its own body. Returns its port.
fn echo_server(address: &str) -> u16 {
    let listener = TcpListener::bind((address, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut request = BufReader::new(&client);
            let head = (&mut request).lines().map_while(Result::ok);
            let lengths = (head.take_while(|line| !line.is_empty()))
                .filter_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
            let mut body = vec![0; lengths.last().unwrap_or(0)];
            request.read_exact(&mut body).unwrap();
            let _ = client.write_all(&[b"HTTP/1.0 200 OK\r\n\r\n", &body[..]].concat());
        }
    });
    port
}

/// Says of every name that it is 192.0.2.1.
fn name_server(address: &str) {
    const ANSWER: [u8; 16] = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 9, 0, 4, 192, 0, 2, 1];
    let (socket, mut query) = (UdpSocket::bind((address, 53)).unwrap(), [0; 512]);
    thread::spawn(move || {
        while let Ok((length, client)) = socket.recv_from(&mut query) {
            let mut reply = [&query[..length], &ANSWER].concat();
            (reply[2], reply[7]) = (0x85, 1);
            socket.send_to(&reply, client).unwrap();
        }
    });
}

pub(crate) fn the_guest_reaches_out_but_not_the_hosts_loopback() {
    let _outside = host::Tap::add("root");
    let [outside, allowed, private] = ["192.0.2.1", "127.0.0.1", "127.0.0.1"].map(echo_server);
    // As systemd-resolved has it.
    name_server("127.0.0.53");
    host::sh(
        "rm -f /etc/resolv.conf; echo nameserver 127.0.0.53 > /run/stub; ln -s /run/stub /etc/resolv.conf",
    );
    let mut guest = Guest::boot(&format!(
        "--cpus 1 --user root --net user,loopback={allowed}"
    ));

    assert!(
        guest
            .sh("getent ahostsv4 server.test")
            .starts_with("192.0.2.1 ")
    );
    let curl = "curl -sS --noproxy '*' --connect-timeout 3 -H Expect:";
    guest.sh(&format!(
        "head -c 8000000 /dev/urandom > /run/sent
         {curl} --data-binary @/run/sent server.test:{outside} | cmp - /run/sent"
    ));
    let ask = |address: &str, port| format!("{curl} -d hello {address}:{port}");
    assert_eq!(guest.sh(&ask("10.0.2.2", allowed)), "hello");
    assert_ne!(guest.try_sh(&ask("10.0.2.2", private)).0, 0);
    assert!(guest.stderr().contains(&format!("loopback={private}")));

    // passt itself would connect this to the host's 127.0.0.1.
    guest.sh(
        "echo 1 > /proc/sys/net/ipv4/conf/eth0/route_localnet; ip link set lo down
              ip address flush dev lo; ip route add 127.0.0.1 via 10.0.2.2",
    );
    assert_ne!(guest.try_sh(&ask("127.0.0.1", private)).0, 0);
}

pub(crate) fn a_restored_guest_is_reached_again() {
    let root = Root::new();
    let mut guest = root.boot("--cpus 1 --net user");
    guest.sh("ip address add 10.0.2.15/24 dev eth0; ip link set eth0 up
              nc -ll -p 7 -e cat > /dev/null 2>&1 &");
    let saved = root.file("saved");
    let saved = saved.display();
    host::sh(&format!("tallyvm snapshot --stop {} {saved}", guest.name()));
    host::assert_refused(
        &format!("tallyvm run --restore {saved} --net tap=tap0"),
        &["user-mode"],
    );

    let _restored = Vm::start(&format!("--restore {saved} --net user,publish=7007:7"));
    let echo = || -> io::Result<String> {
        let (mut server, mut reply) = (TcpStream::connect("127.0.0.1:7007")?, String::new());
        server.write_all(b"hello")?;
        server.shutdown(Shutdown::Write)?;
        server.read_to_string(&mut reply).map(|_| reply)
    };
    wait_for("the echo", || echo().is_ok_and(|reply| reply == "hello"));
}

pub(crate) fn a_burst_outlasts_a_full_backlog() {
    const PORT: u16 = 18090;
    const CLIENTS: usize = 24;
    let mut guest = Guest::boot(&format!("--cpus 1 --net user,publish={PORT}:8000"));
    // It is stopped while the clients come, and its backlog is 9.
    let server = guest
        .sh("cd /tmp; echo hello > index.html; busybox httpd -f -p 8000 >/dev/null 2>&1 & echo $!");
    let curl = format!("curl -sS --noproxy '*' http://127.0.0.1:{PORT}/");
    wait_for("the server", || host::try_sh(&curl).0 == 0);
    guest.sh(&format!("kill -STOP {server}"));
    let clients = [(); CLIENTS].map(|()| {
        let mut client = TcpStream::connect(("127.0.0.1", PORT)).unwrap();
        client.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        client
    });
    let overflows = "awk '/^TcpExt/ { if (!n) { while ($++n != \"ListenOverflows\"); } else print $n }' /proc/net/netstat";
    wait_for("a dropped SYN", || guest.sh(overflows) != "0");
    guest.sh(&format!("kill -CONT {server}"));
    for client in clients {
        assert!(io::read_to_string(client).unwrap().ends_with("hello\n"));
    }
}
